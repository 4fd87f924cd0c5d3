"""Every algorithm acts, learns, resumes and warm-starts on CUDA: on a GPU if there is one, or else on a stand-in."""

from contextlib import nullcontext

import pytest
import torch
from pretend_cuda import pretend_cuda
from tiny_runs import tiny_config

import repertory
from repertory._launch.plugins import ALGORITHMS

pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available")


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
    config = tiny_config(name, tmp_path, monkeypatch) | {"learner.device": "cuda", "actors.device": "cuda"}
    with nullcontext() if torch.cuda.is_available() else pretend_cuda():
        run = repertory.train(config, out=tmp_path / "first", serial=True)
        repertory.resume(run, settings={"stop.updates": 4}, serial=True)
        second = repertory.train(config, out=tmp_path / "second", init_from=run, serial=True)
    assert run.status()["updates"] >= 4
    log = (second.path / "learner.log").read_text()
    assert "Learning on cuda" in log
    assert "Took from" in log
