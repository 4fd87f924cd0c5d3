"""Two learners on two hosts that share no disk."""

import os
import shutil
import sys

import pytest
import torch
from harness import train_small
from lab import obstacle
from ray_lab import RayLab

import repertory
from protocol.formats.checkpoint import Checkpoint

# Without actors or a rate limiter, a resumed run's batches depend only on its stored replay and its seed.
REPEATABLE = {"actors.count": 0, "replay.samples_per_insert": 0, "evaluation.episodes": 0}
KEEP_ALL = {"learner.checkpoint_seconds": 1e-9, "learner.keep_every": 1, "learner.keep": 10**6}
SHOW_CERTIFICATE = "import ssl, sys; print(ssl.get_server_certificate((sys.argv[1], int(sys.argv[2])), timeout=20))"


@pytest.mark.slow
def test_two_learners_on_two_hosts_take_the_steps_of_one_and_survive_the_loss_of_the_second_host(tmp_path):
    if reason := obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    source = train_small(tmp_path / "one", {"learner.learning_rate": 0.01, "learner.precision": "float32"}).path
    with RayLab(tmp_path, ("alpha", "beta")) as lab:
        run = shutil.copytree(source, lab.home("alpha") / "run")
        start = Checkpoint.read(source / "checkpoints/latest")
        assert start.counters.updates == 60, "so the second rank needs the optimizer's state as well as the weights"
        repertory.resume(source, settings=REPEATABLE | {"stop.updates": 80}, serial=True)

        lab.start_node("alpha", "--patience", 15, "--trusted-network")
        lab.start_node("beta", "--learners")
        changes = REPEATABLE | KEEP_ALL | {"stop.updates": 0, "learner.count": 2}
        lab.repertory("resume", "run", "--address", "auto", "--detach", *(f"--set={k}={v}" for k, v in changes.items()))
        status = lab.status_when(lambda status: status["updates"] > 80 and len(status["learners"]) == 2)
        assert [learner["host"] for learner in status["learners"]] == ["alpha", "beta"] and not status["restarts"]
        for host, port in (("alpha", 16000), ("alpha", 16001), ("beta", 16001)):  # the head, and each node's raylet
            certificate = lab.run(sys.executable, "-c", SHOW_CERTIFICATE, lab.addresses[host], port)
            assert "BEGIN CERTIFICATE" in certificate.stdout, certificate.stderr

        lab.hosts["beta"].kill()
        one = Checkpoint.read(source / "checkpoints/latest").networks
        two = Checkpoint.read(run / "checkpoints/step-80").networks
        torch.testing.assert_close(two, one, rtol=0, atol=1e-5)
        assert max((two[name] - start.networks[name]).abs().max() for name in two) > 0.01

        before = lab.status_when(lambda status: [learner["host"] for learner in status["learners"]] == ["alpha"] * 2)
        after = lab.status_when(lambda status: status["updates"] > before["updates"] + 20)
        assert after["restarts"]["learner"] == 1 and lab.stray_packets() == 0
