"""Roles that freeze, environments that hang or crash, and a disk that fills. ray/test_runs.py kills each role."""

import os
import subprocess

import psutil
import pytest
from harness import COMMAND, ENVIRONMENT, alive, command, flags, wait_for
from runs import PROBE, advances, opened, playing, status_when, witnessed

from protocol.formats.checkpoint import Checkpoint
from repertory._api.run import Run

pytestmark = pytest.mark.slow


def test_frozen_roles_and_a_hanging_or_crashing_environment_are_restarted(spawn, tmp_path):
    path, triggers = tmp_path / "run", tmp_path / "triggers"
    triggers.mkdir()  # a file in here makes the environment hang or crash, once
    changes = PROBE | {"patience": 10, "env.kwargs.orders": str(triggers), "evaluation.episodes": 0}
    training = spawn("train", "dqn-cartpole", "--out", path, *flags(changes | {"replay.capacity": 10**6}))
    run = opened(path)
    advances(run)
    with witnessed(run):
        status = status_when(run, playing(1))
        hanging, *frozen = (psutil.Process(status[roles][0]["pid"]) for roles in ("actors", "learners", "replay"))
        (triggers / "hang").touch()
        wait_for(lambda: not (triggers / "hang").exists())
        for process in frozen:
            process.suspend()
        wait_for(lambda: not alive([*frozen, hanging]), 60)
        advances(run)
        assert (path / "learner.log").read_text().count("it made no step in") >= 3
        (triggers / "crash").touch()
        wait_for(lambda: "the probe was told to crash" in (path / "logs/actor-0.log").read_text())
        advances(run)
        assert "Restarting actor-0: OSError" not in (path / "learner.log").read_text(), "only the copy is rebuilt"
    run.stop()
    assert training.wait(30) == 0


def test_a_full_disk_is_a_clear_error_and_the_run_resumes_once_there_is_room(tmp_path):
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else []), "bash", "-ec"]
    (tmp_path / "disk").mkdir()
    mount = "mount -t tmpfs -o size=4m tmpfs disk"
    if subprocess.run([*unshare, mount], cwd=tmp_path).returncode and not os.environ.get("CI"):
        pytest.skip("this needs the right to mount a tmpfs in a namespace")
    script = f"""{mount}
        "$@" > /dev/null & run=$!
        until grep -qs '| loss' disk/run/learner.log; do kill -0 $run; sleep 0.2; done
        cat /dev/zero > disk/filler 2> /dev/null || true
        wait $run || echo $?
        cp -r disk/run run
    """
    changes = PROBE | {"replay.capacity": 20_000, "learner.checkpoint_seconds": 0.2, "evaluation.episodes": 0}
    train = [*COMMAND, "train", "dqn-cartpole", "--out", "disk/run", *flags(changes)]
    result = subprocess.run(
        [*unshare, script, "-", *train], cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True
    )
    assert result.stdout == "1\n" and "No space left on device" in result.stderr and "Traceback" not in result.stderr
    before = Run(tmp_path / "run").status()
    assert before["state"] == "failed" and "No space left on device" in before["reason"]
    updates = Checkpoint.read(tmp_path / "run/checkpoints/latest").counters.updates
    resumed = command("resume", tmp_path / "run", "--serial", f"--set=stop.updates={updates + 5}")
    assert f"Restored update {updates:,}" in resumed.stdout and "Restored replay's table steps" in resumed.stdout
    assert resumed.returncode == 0 and updates > 0
    assert Run(tmp_path / "run").status()["env_steps"] >= before["env_steps"] > 0
