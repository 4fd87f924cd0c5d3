"""A `--serial` run whose environment hangs, is out of reach for a while, or sees the system's clock jump."""

import time

import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from harness import train_small

from protocol.errors import RunError
from protocol.process.watchdog import Watchdog

UNEVALUATED = {"evaluation.episodes": 0, "stop.updates": 20}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("protocol.process.lifecycle.RETRY_SECONDS", 0.01)
    monkeypatch.setattr("protocol.process.watchdog.CHECK_SECONDS", 0.05)


def client_of(on_call):
    """A CartPole that first calls `on_call` with the name of each method."""

    class Client(CartPoleEnv):
        def __init__(self):
            on_call("build")
            super().__init__()

        def reset(self, **options):
            on_call("reset")
            return super().reset(**options)

        def step(self, action):
            on_call("step")
            return super().step(action)

    return Client


class Simulator:
    """Crashes in the run's 50th step, and then refuses so many calls of the method `refused`."""

    def __init__(self, folder, refused, refusals):
        self.folder = folder
        self.refused = refused
        self.refusals = refusals
        self.steps = 0

    def __call__(self, method):
        if method == "step" and (self.folder / "control.json").exists():  # not in the launch's trial
            self.steps += 1
            if self.steps == 50:
                self.crash()
        if self.steps >= 50 and method == self.refused and self.refusals:
            self.refusals -= 1
            raise ConnectionRefusedError("the simulator is starting")

    def crash(self):
        raise ConnectionResetError("the simulator crashed")


@pytest.mark.parametrize("refused", ["build", "reset", "step"])
def test_a_run_waits_for_a_simulator_that_restarts(tmp_path, refused):
    simulator = Simulator(tmp_path, refused, 30)
    status = train_small(tmp_path, UNEVALUATED, env=client_of(simulator)).status()
    assert (status["state"], simulator.refusals) == ("finished", 0)


def test_a_simulator_that_stays_away_for_patience_seconds_ends_the_run(tmp_path):
    with pytest.raises(ConnectionRefusedError):
        train_small(tmp_path, UNEVALUATED | {"patience": 1}, env=client_of(Simulator(tmp_path, "build", 10**9)))


def test_an_environment_that_has_never_worked_is_not_waited_for(tmp_path):
    errors = []

    def on_call(method):
        if method == "step" and (tmp_path / "control.json").exists():
            errors.append(method)
            raise ConnectionRefusedError("nobody listens")

    with pytest.raises(ConnectionRefusedError):
        train_small(tmp_path, UNEVALUATED | {"actors.environments": 1}, env=client_of(on_call))
    assert len(errors) == 3


def test_a_step_that_hangs_is_logged_with_its_place_and_its_copy_is_rebuilt(tmp_path):
    simulator = Simulator(tmp_path, "", 0)
    simulator.crash = lambda: time.sleep(10_000)
    status = train_small(tmp_path, UNEVALUATED | {"patience": 4}, env=client_of(simulator)).status()
    log = (tmp_path / "learner.log").read_text()
    assert status["state"] == "finished" and "actor-0 made no step in 4 s" in log and "time.sleep(10_000)" in log


def test_only_watched_work_outside_a_debugger_is_interrupted(monkeypatch):
    lines = []
    watchdog = Watchdog(0.1, lines.append)
    try:
        time.sleep(0.3)
        with watchdog.watching("learner"), monkeypatch.context() as patch:
            patch.setattr("protocol.process.watchdog.DEBUGGERS", (__name__.partition(".")[0],))
            time.sleep(0.3)
            watchdog.watch("")
        assert not lines
        with pytest.raises(RunError, match="learner made no step"), watchdog.watching("learner"):
            time.sleep(100)
    finally:
        watchdog.close()


@pytest.mark.parametrize("jump", [3600, -3600])
def test_a_step_of_the_systems_clock_is_no_time_of_the_run(tmp_path, monkeypatch, jump):
    now = time.time
    jumping = client_of(lambda method: monkeypatch.setattr(time, "time", lambda: now() + jump))
    status = train_small(tmp_path, UNEVALUATED, env=jumping, minutes=30).status()
    assert status["updates"] == 20 and 0 < status["seconds"] < 1800
