"""The search's forward passes on a CPU, with either of torch's ONNX exporters."""

import gc
import weakref

import numpy as np
import pytest
import torch
from boards import after, tiny_algorithm
from exporters import EXPORTERS, use_exporter

from actors.environments.boards import situation_of
from repertory.networks.inference import Inference


def load_random_weights(networks):
    weights = networks.state_dict()
    for name, parameter in networks.named_parameters():
        weights[name] = 0.1 * torch.randn_like(parameter)
    networks.load_state_dict(weights)


def situation_after(game, moves):
    states = game.adopt([after(game, moves)])
    return situation_of(game, states, game.inspect(states), np.ones(1, bool))


@EXPORTERS
@pytest.mark.parametrize("name", ["connect_four", "othello", "mancala"])
def test_onnxruntime_gives_torchs_answers_and_follows_new_weights(name, exporter, monkeypatch):
    use_exporter(exporter, monkeypatch)
    algorithm = tiny_algorithm({"env.id": f"openspiel:{name}"})
    networks = algorithm.networks().eval().requires_grad_(False)
    frame = algorithm.game.frame
    inference = Inference(networks["network"])
    frames = np.random.default_rng(0).integers(2, size=(70, *frame.shape)).astype(frame.dtype)
    for batch in (frames, frames, frames[:1]):
        for ours, theirs in zip(inference(batch), networks["network"](torch.from_numpy(batch)), strict=True):
            assert ours == pytest.approx(theirs.numpy(), abs=1e-4)
        load_random_weights(networks)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["alphazero", "muzero-tic-tac-toe"])
def test_a_search_gives_the_same_result_without_the_torchscript_exporter(preset, monkeypatch):
    """The weights change after tracing, as an actor's do."""
    algorithm = tiny_algorithm({"algorithm.evaluation_simulations": 20}, preset)
    situation = situation_after(algorithm.task.game, [0, 4])

    def search():
        torch.manual_seed(0)
        networks = algorithm.networks().eval().requires_grad_(False)
        policy = algorithm.policy(networks, None)
        with torch.inference_mode():
            policy.act(situation, 0.0)
        torch.manual_seed(1)
        load_random_weights(networks)
        with torch.inference_mode():
            return policy.act(situation, 0.0).columns

    expected = search()
    use_exporter("torch.export", monkeypatch)
    found = search()
    assert expected["value"][0] != 0
    assert found["value"] == pytest.approx(expected["value"], abs=1e-4)
    assert found["policy"].tolist() == expected["policy"].tolist()


@pytest.mark.parametrize("preset", ["alphazero", "mpv-connect-four", "muzero-tic-tac-toe"])
def test_more_search_policies_add_no_hooks_to_their_networks(preset):
    algorithm = tiny_algorithm(preset=preset)
    networks = algorithm.networks()
    for _ in range(5):
        algorithm.policy(networks, None)
    assert [len(network._load_state_dict_post_hooks) for network in networks.values()] == [1] * len(networks)


def test_a_network_does_not_keep_its_inference_alive():
    network = tiny_algorithm().networks()["network"]
    inference = weakref.ref(Inference(network))
    gc.collect()
    assert inference() is None
