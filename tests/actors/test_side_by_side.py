"""`actors.concurrent`: copies in processes of their own, which step at their own pace."""

import time
from collections import defaultdict
from contextlib import closing

import numpy as np
import psutil
import pytest
import torch
from harness import small_algorithm, train_small

from actors.actor import Actor
from actors.environments.side_by_side.choice import concurrency_notices, processes_for
from actors.evaluation.evaluator import evaluation_mode
from actors.evaluation.scoring import exploring
from actors.paced_rollout import PacedRollout
from actors.rollout import Rollout
from learner.loop import Learner
from protocol.errors import InputError, RunError
from protocol.formats.checkpoint import Checkpoint
from protocol.interfaces.policy import Explore
from protocol.messages import WeightsInfo

APART = {"actors.concurrent": True, "actors.environments": 3}
Seed = np.random.SeedSequence


class Recorder:
    """Stands in for a chunker, and keeps each copy's rows."""

    def __init__(self):
        self.rows = defaultdict(list)

    def append(self, *given):
        *index, row = given
        for place in range(len(row["last"])):
            self.rows[index[0] if index else place].append({name: column[place] for name, column in row.items()})


def played(algorithm, networks, steps, apart=True):
    """Each copy's first rows, and the episodes that have ended."""
    explore = Explore(np.random.default_rng(0), np.arange(3) / 3)
    arguments = algorithm, networks, explore, Seed(1)
    rollout = PacedRollout(*arguments, processes_for(algorithm, 3, False)) if apart else Rollout(*arguments)
    rollout.chunker = recorder = Recorder()
    episodes = []
    with closing(rollout.environments):
        while min(len(recorder.rows[copy]) for copy in range(3)) < steps:
            episodes += rollout.step(WeightsInfo())
            time.sleep(0.001)
    return [recorder.rows[copy][:steps] for copy in range(3)], episodes


def test_copies_at_their_own_pace_give_the_rows_of_copies_in_turn_with_memory_masks_and_stacks():
    changes = {"env.id": "waiting:Walk", "env.kwargs.seconds": 0.005, "env.history": 3, "algorithm.epsilon": 0}
    algorithm = small_algorithm(APART | changes, "r2d2")
    networks = algorithm.networks()
    in_turn, apart = (played(algorithm, networks, 30, apart)[0] for apart in (False, True))
    assert {"state", "legal"} <= in_turn[0][0].keys()
    for ours, theirs in zip(np.ravel(in_turn), np.ravel(apart), strict=True):
        assert ours.keys() == theirs.keys()
        for name in ours:
            np.testing.assert_allclose(ours[name], theirs[name], atol=1e-5, err_msg=name)


def until(done, *roles):
    deadline = time.monotonic() + 60
    while not done():
        assert time.monotonic() < deadline
        for role in roles:
            role.step(0.001)


@pytest.mark.parametrize("method", ["step", "reset"])
def test_a_copy_that_stands_still_holds_up_no_other_and_is_stored_when_it_goes_on(stage, tmp_path, method):
    gate = tmp_path / "gate"
    changes = {"env.id": "waiting:Gated", "env.kwargs": {"gate": str(gate), "method": method}}
    staged = stage(APART | changes | {"replay.samples_per_insert": 0, "replay.min_size": 1})
    staged.publish(staged.algorithm.networks())
    gate.mkdir()
    with closing(Actor(staged.experiment, staged.role_context())) as actor:
        until(lambda: staged.status().env_steps > 200, actor)
        assert (gate / "taken").exists()
        assert staged.sample(500).data["observation"][..., 0].max() < 10
        gate.rename(tmp_path / "open")
        until(lambda: staged.sample(100).data["observation"][..., 0].max() == 10, actor)


@pytest.mark.parametrize(
    ("preset", "env", "kwargs"),
    [("ppo", "waiting:Gated", {"method": "step"}), ("ppo-self-play", "waiting:gated_game", {})],
)
def test_a_synchronous_learner_does_not_wait_for_a_copy_that_stands_still(stage, tmp_path, preset, env, kwargs):
    gate = tmp_path / "gate"
    changes = {"env.id": env, "env.kwargs": {"gate": str(gate), **kwargs}, "learner.batch_size": 3}
    changes |= {"algorithm.max_lag": 0, "algorithm.unroll_length": 8, "algorithm.minibatches": 2, "actors.count": 1}
    staged = stage(APART | changes | {"replay.min_size": 1, "learner.publish_every": 1}, preset)
    gate.mkdir()
    with (
        closing(Learner(staged.experiment, staged.role_context())) as learner,
        closing(Actor(staged.experiment, staged.role_context())) as actor,
    ):
        until(lambda: learner.updates >= 5, actor, learner)
        assert (gate / "taken").exists()
        gate.rename(tmp_path / "open")
        until(lambda: learner.updates >= 8, actor, learner)


def test_a_copy_has_a_main_thread_and_global_generators_of_its_own_and_is_closed(tmp_path):
    algorithm = small_algorithm(APART | {"env.id": "waiting:Fussy", "env.kwargs.folder": str(tmp_path)})
    before = set(tmp_path.iterdir())
    rows, episodes = played(algorithm, algorithm.networks(), 8)
    assert episodes and not any(episode.error for episode in episodes)
    assert len({float(value) for own in rows for value in own[1]["observation"][:2]}) == 6
    closed = [int(path.name) for path in set(tmp_path.iterdir()) - before]
    assert len(closed) == 3
    assert not any(map(psutil.pid_exists, closed))


def failing(how, **changes):
    algorithm = small_algorithm(APART | {"env.id": "waiting:Failing", "env.kwargs.how": ""} | changes)
    algorithm.run.env.kwargs["how"] = how  # only now, as the trial would fail
    return played(algorithm, algorithm.networks(), 5)


def test_an_error_that_repeats_is_raised_with_the_copys_traceback_and_a_death_is_named():
    with pytest.raises(KeyError, match="no such joint") as raised:
        failing("raises")
    assert "waiting.py" in raised.value.__notes__[0]
    with pytest.raises(RunError, match=r"the process of copy \d of environment 'waiting:Failing' has died"):
        failing("dies")


def test_a_copy_that_hangs_costs_its_episode():
    rows, episodes = failing("hangs", patience=0.5)
    assert [row["last"] for row in rows[0]] == [False, False, True, False, False]
    assert "made no step" in episodes[0].error


@pytest.mark.parametrize(
    ("env", "kwargs", "said"),
    [
        ("Walk", {}, ""),
        ("Busy", {}, ""),
        ("Sleeper", {"step": 0, "first_reset": 0.3}, ""),
        ("Sleeper", {"step": 0.002}, "side by side"),
        ("DrawingGlobally", {}, "side by side"),
        ("Counted", {}, "changes waiting.Counted.copies"),
        ("Drawing", {}, "changes waiting.GENERATOR"),
        ("Trading", {}, "changes waiting.WORLD"),
    ],
)
def test_auto_parts_only_copies_that_wait_and_share_nothing(env, kwargs, said):
    algorithm = small_algorithm({"env.id": f"waiting:{env}", "env.kwargs": kwargs})
    notices = concurrency_notices(algorithm)
    assert [said in line for line in notices] == [True] * bool(said)
    assert processes_for(algorithm, 2, repeatable=True) is None
    if said != "side by side":
        assert processes_for(algorithm, 2, repeatable=False) is None


def test_too_many_processes_are_refused():
    with pytest.raises(InputError, match="at most 256"):
        concurrency_notices(small_algorithm(APART | {"actors.environments": 257}))


def test_slow_episodes_have_their_share_of_a_score_that_does_not_depend_on_timing():
    def evaluate(seconds):
        changes = {"env.id": "waiting:Walk", "env.kwargs.seconds": seconds, "algorithm.lstm": 4}
        algorithm = small_algorithm(APART | changes | {"actors.environments": 8}, "ppo")
        torch.manual_seed(0)
        return evaluation_mode(algorithm, algorithm.networks()).evaluate(100, Seed(0), exploring(0), None, None)

    uneven = evaluate(0.01)
    assert uneven == evaluate(0)
    assert uneven["episodes"] == 100
    assert 0.35 < uneven["mean_return"] < 0.65


def test_several_agents_are_evaluated_side_by_side_under_auto(tmp_path):
    changes = {"env.id": "waiting:gated_game", "env.kwargs.gate": str(tmp_path / "gate"), "actors.environments": 3}
    algorithm = small_algorithm(changes, "ppo-self-play")
    mode = evaluation_mode(algorithm, algorithm.networks())
    values = mode.evaluate(5, Seed(0), None, None, None)
    assert mode._kept.processes
    assert (values["episodes"], values["return/early"], values["return/late"]) == (5, 11, 1110)


def test_a_serial_run_with_copies_side_by_side_repeats_whatever_their_pace(tmp_path):
    def weights(seconds):
        changes = {"env.id": "waiting:Walk", "env.kwargs.seconds": seconds, "stop.updates": 20}
        train_small(tmp_path / str(seconds), APART | changes)
        return Checkpoint.read(tmp_path / str(seconds) / "checkpoints/latest").networks

    fast, slow = weights(0), weights(0.002)
    assert all(torch.equal(fast[name], slow[name]) for name in fast)
