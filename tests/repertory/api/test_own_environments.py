"""An environment given as a class or a function: how it travels, is seeded, is limited in number, and is closed."""

import random
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from harness import ENVIRONMENT

import repertory
from protocol.formats.checkpoint import Checkpoint
from protocol.process.lifecycle import PROGRESS, building
from repertory._commands.check import rehearse
from repertory._launch import own_environments

TINY = {
    "preset": "dqn-cartpole",
    "algorithm.n_step": 1,
    "actors.environments": 2,
    "replay.min_size": 20,
    "learner.batch_size": 8,
    "evaluation.episodes": 0,
    "stop.updates": 3,
    "stop.score": np.inf,
}
train = partial(repertory.train, TINY, serial=True)


class Paying(gymnasium.Env):
    """Three steps, each paying `reward`. It draws its observations from the global generators."""

    observation_space = gymnasium.spaces.Box(0, 1, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, reward=1.0):
        self.reward = reward

    def observe(self):
        return np.array([random.random(), np.random.random()], np.float32)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), self.reward, self.steps == 3, False, {}


@pytest.fixture
def counted():
    """An environment class that knows how many of its copies are open, and the most that ever were."""

    class Counted(Paying):
        open = most = 0

        def __init__(self):
            super().__init__()
            Counted.open += 1
            Counted.most = max(Counted.most, Counted.open)

        def close(self):
            Counted.open -= 1

    return Counted


def test_each_run_keeps_its_own_lambda_though_they_share_a_name(tmp_path):
    runs = [train(env=lambda reward=reward: Paying(reward), out=tmp_path / str(reward)) for reward in (1, 2)]
    assert [repertory.evaluate(run, 3)["mean_return"] for run in runs] == [3, 6]


def test_a_partial_is_never_replaced_by_its_class_and_can_be_given_again(tmp_path, monkeypatch):
    run = train(env=partial(Paying, 5), out=tmp_path)
    monkeypatch.setattr(own_environments, "_BY_RUN", {})  # as in another process
    for call in (repertory.evaluate, repertory.resume):
        with pytest.raises(repertory.InputError, match=r"Give it again.*env=MyEnv.*--env my_module:MyEnv"):
            call(run)
    assert repertory.evaluate(run, 2, env=f"{__name__}:Paying")["mean_return"] == 3
    repertory.resume(run, env=partial(Paying, 5), settings={"stop.updates": 5}, serial=True)
    result = repertory.evaluate(run, 2)
    assert (result["step"], result["mean_return"]) == (5, 15)


def test_an_environment_that_is_given_again_must_have_the_runs_spaces(tmp_path):
    class Wider(Paying):
        action_space = gymnasium.spaces.Discrete(3)

    with pytest.raises(repertory.InputError, match="other spaces"):
        repertory.evaluate(train(env=Paying, out=tmp_path), env=Wider)


def test_what_cannot_be_copied_or_sent_is_refused_before_a_folder_is_made(tmp_path):
    lock = threading.Lock()
    with pytest.raises(repertory.InputError, match="cannot be sent to another process"):
        repertory.train(TINY, env=lambda: lock and Paying(), out=tmp_path / "run")
    with pytest.raises(repertory.InputError, match="an instance of Paying"):
        train(env=Paying(), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_serial_run_repeats_with_global_generators_and_leaves_the_callers_alone(tmp_path):
    def draws():
        return random.random(), np.random.random(), torch.rand(1).item()

    def seed_all(seed):
        for seeder in (random.seed, np.random.seed, torch.manual_seed):
            seeder(seed)

    weights = []
    for callers_seed in (1, 2):
        seed_all(callers_seed)
        expected = draws()
        seed_all(callers_seed)
        run = train(env=Paying, out=tmp_path / str(callers_seed))
        repertory.evaluate(run, 2)
        assert draws() == expected
        weights.append(Checkpoint.read(run.path / "checkpoints/latest").networks)
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_evaluation_repeats_with_its_seed(tmp_path):
    run = train(env=lambda: Paying(random.random() + np.random.random()), out=tmp_path)
    first, again, other = (repertory.evaluate(run, 2, seed=seed)["mean_return"] for seed in (0, 0, 1))
    assert first == again != other


def test_evaluation_and_videos_keep_to_the_actors_number_of_copies(tmp_path, counted):
    evaluated = {"evaluation": {"episodes": 1, "full_episodes": 5, "video_every": 1}, "stop.score": 3}
    run = train(env=counted, out=tmp_path, settings=evaluated)
    assert (counted.most, counted.open) == (4, 0), "two in the actor, and two in the evaluator"
    counted.most = 0
    assert repertory.evaluate(run, 7)["episodes"] == 7
    assert (counted.most, counted.open) == (2, 0)


def test_check_needs_only_one_copy_at_a_time(counted):
    with own_environments.giving({"mine:Counted": counted}):
        lines = list(rehearse("dqn-cartpole", {"env.id": "mine:Counted", "actors.environments": 1}))
    assert lines[-1] == "Loaded the checkpoint and played with it"
    assert (counted.most, counted.open) == (1, 0)


def test_copies_are_closed_after_a_role_raises(tmp_path, counted):
    class Failing(counted):
        def step(self, action):
            if counted.open > 1:  # the launch tries out a single copy
                raise OSError("the rig is on fire")
            return super().step(action)

    with pytest.raises(Exception, match="on fire"):
        train(env=Failing, out=tmp_path)
    assert counted.most >= 2 and counted.open == 0


def test_each_part_that_is_built_counts_as_progress():
    with building():
        before = PROGRESS.count
        with building():
            pass
        assert PROGRESS.building and PROGRESS.count > before
    assert not PROGRESS.building


SCRIPT = """
import pathlib, signal, sys, tempfile, time
import repertory
from test_own_environments import TINY, Paying

folder = pathlib.Path(sys.argv[1])

class Rig(Paying):
    def __init__(self, reward):
        super().__init__(reward)
        signal.signal(signal.SIGALRM, signal.SIG_IGN)  # raises off the main thread
        self.lease = pathlib.Path(tempfile.mkdtemp(".lease", dir=folder))

    def close(self):
        time.sleep(3 if len(list(folder.glob("*.lease"))) > 1 else 0)
        self.lease.rmdir()

settings = {"actors.environments": 3, "evaluation.episodes": 1}
run = repertory.train(TINY, env=lambda: Rig(7), out=folder / "run", settings=settings, detach=True)
run.wait()
assert not run.status()["restarts"]
"""


@pytest.mark.slow
def test_a_scripts_environment_trains_on_ray_on_the_main_thread_and_is_closed_however_slowly(tmp_path):
    script = f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n{SCRIPT}"
    subprocess.run([sys.executable, "-c", script, tmp_path], env=ENVIRONMENT, check=True, timeout=240)
    assert not list(tmp_path.glob("*.lease"))
    assert "21.0 ± 0" in (tmp_path / "run/learner.log").read_text()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"cloudpickle" in path.read_bytes()]
