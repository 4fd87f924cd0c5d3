"""Submits a run to a local Ray cluster as a job, kills it, and submits the same line until it has finished.

The environment's module reaches the roles only through the job's `working_dir`. It needs `ray[default]`, and root: the
cluster runs in a network namespace of its own, where Ray's dashboard can reach no outside address.
"""

import argparse
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from protocol.formats.run_folder import RunFolder

RAY = [sys.executable, "-m", "ray.scripts.scripts"]
JOB_SERVER = "http://127.0.0.1:8265"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path)
parser.add_argument("--updates", type=int, default=2000, help="The run's budget. It is killed after a third of it.")
arguments = parser.parse_args()
folder = RunFolder(arguments.run.absolute())

if any(name != "lo" and interface.isup for name, interface in psutil.net_if_stats().items()):
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    sys.exit(subprocess.run([*isolated, sys.executable, *sys.argv]).returncode)


def submit(project: Path) -> "subprocess.Popen[bytes]":
    settings = [f"stop.updates={arguments.updates}", "stop.score=inf", "learner.checkpoint_seconds=1"]
    settings += ["evaluation.episodes=0", "replay.min_size=200", "env.kwargs.seconds=0.002"]
    train = [sys.executable, "-P", "-m", "repertory", "train", "dqn-cartpole", "--env=sleepy:Sleepy-v0"]
    train += ["--address=auto", f"--out={folder.path}", "--resume", *(f"--set={setting}" for setting in settings)]
    job = ["job", "submit", f"--address={JOB_SERVER}", f"--working-dir={project}"]
    return subprocess.Popen([*RAY, *job, "--", *train])


def report(job: "subprocess.Popen[bytes]") -> tuple[int, str, int]:
    code = job.wait()
    status = folder.status()
    print(f"==> exit code {code}: {status.state} in launch {status.launch}, at {status.updates:,} updates", flush=True)
    return code, status.state, status.launch


with tempfile.TemporaryDirectory() as scratch:
    project = Path(scratch, "project")
    project.mkdir()
    shutil.copy(Path(__file__).with_name("sleepy.py"), project)
    # With this file in its home, Ray's head asks no cloud metadata service where it is.
    Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=scratch, RAY_TMPDIR=scratch, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_worker_niceness="0")
    start = [*RAY, "start", "--head", "--block", "--num-cpus=1", "--object-store-memory=100000000"]
    with subprocess.Popen(
        start, cwd=scratch, stdout=subprocess.PIPE, env=os.environ | {"PYTHONUNBUFFERED": "1"}
    ) as head:
        try:
            assert head.stdout and any(b"Ray runtime started" in line for line in head.stdout), "Ray did not start"
            job = submit(project)
            while job.poll() is None and folder.saved_status().updates < arguments.updates / 3:
                time.sleep(0.2)
            assert job.poll() is None, "the job ended before it could be killed"
            os.kill(folder.saved_status().pid, signal.SIGKILL)
            code, state, _ = report(job)
            assert code and state == "failed"
            assert report(submit(project)) == (0, "finished", 1)
            assert report(submit(project)) == (0, "finished", 1), "a finished run is left alone"
        finally:
            head.terminate()
