import numpy as np
import pytest
import torch
from torch import nn

import repertory
from protocol.formats.checkpoint import Checkpoint
from repertory._api.evaluation import evaluate
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings
from repertory.networks.encoders import Convolutions
from repertory.networks.inference import Inference

OWN = {"algorithm.body": f"{__name__}:Encoder"}
TINY = {
    "algorithm": {"width": 8, "simulations": 4, "evaluation_simulations": 4},
    "actors.environments": 8,
    "replay.min_size": 30,
    "learner": {"batch_size": 8, "device": "cpu", "publish_every": 2},
    "evaluation.episodes": 0,
    "stop": {"steps": 0, "score": float("inf"), "minutes": 0},
}


class Encoder(nn.Module):
    """A user's network with buffers, which works only on floats of [batch, *shape]."""

    def __init__(self, shape):
        super().__init__()
        self.axes = len(shape)
        self.dense = nn.Linear(int(np.prod(shape)), 6)
        self.norm = nn.BatchNorm1d(6)

    def forward(self, frames):
        assert frames.ndim == 1 + self.axes
        return self.norm(self.dense(frames.flatten(1))).tanh()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "network"),
    [
        ("alphazero-tic-tac-toe", "network"),
        ("mpv-connect-four", "small"),
        ("muzero-tic-tac-toe", "model.representation"),
        ("muzero-cartpole", "model.representation"),
    ],
)
def test_a_searching_algorithm_trains_and_plays_with_a_users_network(tmp_path, preset, network):
    repertory.train(preset, out=tmp_path, settings=TINY | OWN | {"stop.updates": 5}, serial=True)
    untrained, trained = (Checkpoint.read(tmp_path / "checkpoints" / name).networks for name in ("step-0", "latest"))
    name = f"{network}.own.own.dense.weight"
    assert not trained[name].equal(untrained[name])
    assert evaluate(tmp_path, "latest", 2, 0)["episodes"] == 2


@pytest.mark.parametrize(
    ("preset", "name", "method"),
    [("alphazero-tic-tac-toe", "network", "forward"), ("muzero-tic-tac-toe", "model", "initial")],
)
def test_the_search_follows_new_weights_and_buffers_of_a_users_network(preset, name, method):
    algorithm = build_experiment(read_settings(preset, TINY | OWN)).algorithm()
    network = algorithm.networks()[name].eval().requires_grad_(False)
    inference = Inference(network, method)
    torch.manual_seed(0)
    history = (1,) if method == "initial" else ()
    frames = torch.rand(5, *history, *algorithm.task.frame.shape) < 0.5
    for _ in range(2):
        state = network.state_dict()
        network.load_state_dict(
            {key: 0.1 + torch.rand(state[key].shape) / 9 for key in state if ".own." in f".{key}"}, strict=False
        )
        torch.testing.assert_close(
            list(inference.tensors(frames)), list(getattr(network, method)(frames)), atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("preset", ["alphazero-tic-tac-toe", "muzero-cartpole"])
@pytest.mark.parametrize(
    ("body", "cause"),
    [("resent", "unknown body 'resent'.*'resnet', or module:Name"), ("json:JSONDecoder", "no network class")],
)
def test_a_body_that_is_neither_built_in_nor_a_network_is_refused(tmp_path, preset, body, cause):
    with pytest.raises(repertory.InputError, match=cause):
        repertory.train(preset, out=tmp_path / "run", settings={"algorithm.body": body}, serial=True)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(("pixels", "expected"), [([200, 200, 197], [0, -12, 98.5]), ([200], [100])])
def test_frame_differences_are_signed_and_are_followed_by_the_latest_frame(pixels, expected, mixed):
    encoder, seen = Convolutions((len(pixels), 1, 1, 1), 0.5, [(1, 1, 1)], differences=8), []
    encoder.layers[0].register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].flatten().tolist()))
    with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
        encoder(torch.tensor(pixels, dtype=torch.uint8).view(1, -1, 1, 1, 1))
    assert seen == expected
