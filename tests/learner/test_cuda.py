"""Every algorithm acts, learns, resumes and warm-starts on CUDA: on a GPU if there is one, or else on a stand-in."""

from contextlib import nullcontext

import pytest
import torch
from pretend_cuda import pretend_cuda

import repertory
from repertory._launch.plugins import ALGORITHMS

pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available")
RUN = {"learner.device": "cuda", "actors.device": "cuda", "evaluation.episodes": 0, "stop.updates": 2}
RUN |= {"actors.count": 1, "actors.environments": 2, "learner.batch_size": 4, "replay.min_size": 4}
NARROW = {"hidden": [4]}
REPLAYED = NARROW | {"chunk_length": 2}
UNROLLED = NARROW | {"unroll_length": 2}
SEARCHED = {"simulations": 2, "blocks": 1, "width": 4}
RAINBOW = dict.fromkeys(("categorical", "noisy", "prioritized"), True) | {"muon": 1}
CONTINUOUS = {"id": "cues:Cue", "kwargs": {"continuous": True}}
CASES = {
    "ppo": ({"id": "Taxi-v4"}, UNROLLED | {"lstm": 2, "epochs": 1, "minibatches": 1}),
    "self-play": ({"id": "openspiel:kuhn_poker"}, UNROLLED | {"pool_size": 1, "pool_every": 1, "minibatches": 1}),
    "impala": ({"id": ["CartPole-v1", "Pendulum-v1"]}, UNROLLED | {"lstm": 2}),
    "dqn": ({"id": "spaces_lab:SpacesCamera-v0"}, REPLAYED | RAINBOW | {"convolutions": [[2, 3, 2]]}),
    "r2d2": ({"id": "games:Masked-v0"}, REPLAYED | {"lstm": 2, "burn_in": 1, "n_step": 1}),
    "sac": (CONTINUOUS, REPLAYED | {"critic_hidden": [4]}),
    "magic": (CONTINUOUS, REPLAYED),
    "bc": ({"id": "cues:Cue"}, NARROW),
    "muzero": ({"id": "cues:Cue"}, SEARCHED | {"chunk_length": 2, "td_steps": 1, "reanalyse": 0.5}),
    "alphazero": ({"id": "openspiel:tic_tac_toe"}, SEARCHED | {"body": "resnet"}),
    "mpv": ({"id": "openspiel:tic_tac_toe"}, SEARCHED | {"large_blocks": 1, "large_width": 4}),
}


def test_the_stand_in_refuses_what_cuda_refuses():
    with pretend_cuda():
        there, here = torch.ones(2, device="cuda"), torch.ones(2)
        assert (there + here.to("cuda") * here[0]).cpu().numpy().tolist() == [2, 2]
        with pytest.raises(RuntimeError, match="on the GPU and on the CPU"):
            there.allclose(here)
        with pytest.raises(TypeError):
            there.numpy()


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_algorithm_trains_resumes_and_warm_starts_on_cuda(name, tmp_path, monkeypatch):
    env, algorithm = CASES[name]
    config = RUN | {"env": env, "algorithm": {"name": name, **algorithm}}
    if name == "bc":
        record = pytest.importorskip("repertory._commands.record_dataset").record
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
        on_cpu = {"algorithm.name": "dqn", "learner.device": "cpu", "actors.device": "cpu"}
        record(repertory.train(config, settings=on_cpu, out=tmp_path / "expert", serial=True).path, "cues-v0", 4)
        config |= {"replay.dataset": "cues-v0", "actors.count": 0}
    with nullcontext() if torch.cuda.is_available() else pretend_cuda():
        run = repertory.train(config, out=tmp_path / "first", serial=True)
        repertory.resume(run, settings={"stop.updates": 4}, serial=True)
        second = repertory.train(config, out=tmp_path / "second", init_from=run, serial=True)
    assert run.status()["updates"] >= 4
    log = (second.path / "learner.log").read_text()
    assert "Learning on cuda" in log
    assert "Took from" in log
