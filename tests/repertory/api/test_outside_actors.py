"""The examples, against real runs that have no actors of their own."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from harness import ROOT, command, metrics, wait_for

import repertory

pytestmark = pytest.mark.slow

QUICK = {"stop.updates": 800, "learner.log_seconds": 0.5}


@contextmanager
def running(*arguments, **options):
    with subprocess.Popen(arguments, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def outside_run(path, **options):
    run = repertory.train("magic-outside", out=path, settings=QUICK, detach=True, **options)
    try:
        wait_for(lambda: run.status()["state"] == "waiting", 240)
        yield run
    finally:
        run.stop()


def test_a_run_fed_only_by_c_actors_that_come_and_go_learns(tmp_path):
    build = ["cc", "-Wall", "-Wextra", "-Werror", ROOT / "examples/thrower.c", "-o", tmp_path / "thrower"]
    built = shutil.which("cc") and not subprocess.run([*build, "-lzmq", "-lmsgpackc", "-lcjson", "-lm"]).returncode
    if not built and not os.environ.get("CI"):
        pytest.skip("this needs a C compiler, libzmq3-dev, libmsgpack-dev and libcjson-dev")
    with outside_run(tmp_path / "run") as run:
        thrower = (tmp_path / "thrower", run.path / "connection.json")
        assert "only outside actors" in command("scale", run.path, 1).stderr
        with running(*thrower):
            wait_for(lambda: any(service["rate"] for service in run.status()["services"]))
        with running(*thrower), running(*thrower):
            run.wait()
    assert metrics(run, "learner")[-1]["mean_return"] > -4.5, "ten random throws score about -12"
    agent, misses = repertory.load(run), []
    for distance, wind in np.random.default_rng(0).uniform(-1, 1, (100, 2)):
        angle, speed = agent.act([distance, wind]) * [0.4, 4] + [np.pi / 4, 10]
        misses.append((speed * np.cos(angle) + wind) * 2 * speed * np.sin(angle) / 9.81 - (10 + 4 * distance))
    assert np.abs(misses).mean() < 0.6


def test_the_python_example_tunes_its_function_without_torch(tmp_path):
    example = ROOT / "examples/tune_function.py"
    assert len(example.read_text().splitlines()) < 40
    with (
        outside_run(tmp_path, serial=True) as run,
        running(sys.executable, example, tmp_path / "connection.json") as actor,
    ):
        wait_for(lambda: [report["pid"] for report in run.status()["actors"]] == [actor.pid])
        assert "torch" not in "".join(area.path for area in psutil.Process(actor.pid).memory_maps())
        run.wait()
    agent, contexts = repertory.load(run), np.random.default_rng(0).uniform(-1, 1, (100, 2))
    best = np.stack([contexts.prod(1), np.sin(2 * contexts[:, 0]) / 2], axis=1)
    assert np.abs([agent.act(context) for context in contexts] - best).mean() < 0.1


def test_a_client_waits_for_a_run_that_is_still_starting_and_not_for_one_that_is_absent(tmp_path):
    with pytest.raises(repertory.InputError, match=r"connection\.json"):
        repertory.connect(tmp_path / "connection.json")
    run = repertory.train("dqn-cartpole", out=tmp_path, settings={"actors.count": 0}, serial=True, detach=True)
    try:
        with repertory.connect(tmp_path / "connection.json") as replay:
            assert replay.status()["env_steps"] == 0
    finally:
        run.stop()


def test_a_client_of_a_resumed_run_gets_the_addresses_of_that_launch(tmp_path):
    settings = {"stop.updates": 1, "evaluation.episodes": 0}
    run = repertory.train("ppo", env="CartPole-v1", out=tmp_path, settings=settings, serial=True)
    run = repertory.resume(run, settings={"actors.count": 0, "stop.updates": 2}, serial=True, detach=True)
    try:
        with repertory.connect(tmp_path / "connection.json") as client:
            assert client.act(np.zeros((3, 4))).action.shape == (3,)
    finally:
        run.stop()
