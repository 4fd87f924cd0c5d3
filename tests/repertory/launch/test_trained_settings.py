"""A change takes effect or is refused, whether it comes by `--set`, by an edit of config.toml or by `--init-from`."""

import datetime
import decimal
import enum
from contextlib import closing

import numpy as np
import pytest
from cues import Cue, Lamps, Pair
from gymnasium.spaces import Box
from harness import Stage, train_small

import repertory
from protocol.formats.checkpoint import Checkpoint
from protocol.messages import Sample
from repertory import InputError
from repertory._commands.fit import fit
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings

TINY = {"stop.updates": 1, "learner.batch_size": 4, "actors.environments": 2, "algorithm.unroll_length": 4}
TINY |= {"evaluation.episodes": 2}
SEEN = np.float32([1])
given = []


def recording(**kwargs):
    given.append(kwargs)
    return Cue()


def train(out, changes=None, **options):
    options = {"env": Cue} | options
    return repertory.train("ppo", out=out, serial=True, settings=TINY | (changes or {}), **options)


def edit(run, old, new):
    config = run.path / "config.toml"
    assert old in config.read_text()
    config.write_text(config.read_text().replace(old, new))


@pytest.mark.parametrize("by_edit", [False, True])
def test_other_rewards_start_the_scores_anew(tmp_path, by_edit):
    run = train(tmp_path, {"env.kwargs.pay": 100.5})
    changes = {"env.wrappers": [{"name": "ClipReward", "kwargs": {"max_reward": 1.0}}]}
    if by_edit:
        edit(run, "100.5", "1.0")
    repertory.resume(run, serial=True, settings={"stop.updates": 2} | ({} if by_edit else changes))
    assert Checkpoint.read(tmp_path / "checkpoints/best").counters.score <= 1
    assert (tmp_path / "checkpoints/before-resume-1/best").exists()


@pytest.mark.parametrize(
    ("old", "new"), [('"tanh"', '"relu"'), ('activation = "tanh"', ""), ('channels = "auto"', 'channels = "last"')]
)
def test_an_edit_that_would_misread_the_weights_is_refused(tmp_path, old, new):
    run = train(tmp_path)
    edit(run, old, new)
    with pytest.raises(InputError, match="was edited"):
        repertory.load(run)
    with pytest.raises(InputError, match="cannot change on resume"):
        repertory.resume(run, serial=True, settings={"stop.updates": 2})


def test_the_weights_with_which_a_run_finished_survive_a_resume(tmp_path):
    run = train(tmp_path, {"learner.keep": 0})
    final = repertory.load(run).value(SEEN)
    repertory.resume(run, serial=True, settings={"stop.updates": 3})
    assert repertory.load(run, "finished-1").value(SEEN) == final != repertory.load(run).value(SEEN)


def test_repeating_a_command_is_refused_if_the_finished_run_was_trained_otherwise(tmp_path):
    train(tmp_path, resume=True, seed=3)
    assert train(tmp_path, resume=True, actors=1).status()["launch"] == 0
    with pytest.raises(InputError, match=r"with seed 3, and this command trains .* with seed 5"):
        train(tmp_path, resume=True, seed=5)
    with pytest.raises(InputError, match=r"has finished, and with another env\.kwargs"):
        train(tmp_path, {"env.kwargs.pay": 2.0}, resume=True)


def test_a_value_keeps_its_type_from_train_to_eval_and_a_secret_stays_out_of_checkpoints(tmp_path):
    kwargs = {"day": datetime.date(2020, 1, 1), "at": [datetime.time(9)], "rate": 1.0, "api_key": "hunter2"}
    given.clear()
    run = train(tmp_path, {"env.kwargs": kwargs}, env=recording)
    repertory.evaluate(run, 1)
    repertory.resume(run, serial=True, settings={"stop.updates": 2})
    assert {repr(sorted(one.items())) for one in given} == {repr(sorted(kwargs.items()))}
    assert not any(b"hunter2" in path.read_bytes() for path in (tmp_path / "checkpoints").iterdir())


@pytest.mark.parametrize("value", [decimal.Decimal(1), enum.IntEnum("Level", "LOW").LOW, {1: 2}, {1, 2}])
def test_a_value_that_would_come_back_as_another_type_is_refused(tmp_path, value):
    with pytest.raises(InputError, match=r"env\.kwargs\.level"):
        train(tmp_path, {"env.kwargs.level": value}, env=recording)


@pytest.mark.parametrize("normalized", [False, True])
def test_a_warm_start_reads_observations_as_its_source_did(tmp_path, normalized):
    own = {"algorithm.normalize_observations": normalized, "algorithm.normalize_rewards": normalized}
    source = train_small(tmp_path / "a", own | {"algorithm.activation": "tanh"})
    settings = {"algorithm.hidden": [16], "stop.updates": 1, "replay.min_size": 16, "evaluation.episodes": 0}
    settings["stop.score"] = float("inf")
    options = {"config": "dqn-cartpole" if normalized else "dqn", "serial": True, "init_from": source}
    run = repertory.train(out=tmp_path / "b", settings=settings, **options)
    seen = np.float32([0.1, 0.2, 0.03, -0.1])
    assert repertory.load(run, 0).value(seen) == repertory.load(source).value(seen)
    settings["algorithm.normalize_observations"] = not normalized
    with pytest.raises(InputError, match="would misread"):
        repertory.train(out=tmp_path / "c", settings=settings, **options)


def test_a_warm_start_on_a_dict_in_another_order_is_refused(tmp_path):
    source = train(tmp_path / "a", env=Lamps)
    with pytest.raises(InputError, match="trained on observation/east, observation/west"):
        train(tmp_path / "b", {"env.kwargs.order": ["west", "east"]}, env=Lamps, init_from=source)


class Wide(Cue):
    def __init__(self, bound):
        super().__init__()
        self.action_space = Box(-bound, bound, (1,))


def test_self_play_refuses_an_edited_action_range(tmp_path, monkeypatch):
    monkeypatch.setattr("cues.Wide", Wide, raising=False)
    settings = TINY | {"env.kwargs": {"task": "Wide", "bound": 1.0}}
    run = repertory.train(env="cues:Pair", out=tmp_path, serial=True, settings=settings)
    with pytest.raises(InputError, match="low = -10"):
        repertory.evaluate(run, 2, settings={"env.kwargs.bound": 10.0})
    with pytest.raises(InputError, match="low = -10"):
        repertory.resume(run, serial=True, settings={"env.kwargs.bound": 10.0, "stop.updates": 2})


def test_a_warm_start_with_the_agents_in_another_order_is_refused(tmp_path, monkeypatch):
    source = repertory.train(env=Pair, out=tmp_path / "a", serial=True, settings=TINY)
    monkeypatch.setattr(Pair, "possible_agents", ("second", "first"))
    with pytest.raises(InputError, match="trained on first, second"):
        repertory.train(env=Pair, out=tmp_path / "b", serial=True, settings=TINY, init_from=source)


def test_the_scale_of_normalised_rewards_stays_with_the_weights(tmp_path):
    run, seen = train_small(tmp_path, {"algorithm.normalize_rewards": True}), np.zeros(4, np.float32)
    value = repertory.load(run).value(seen)
    edit(run, "gamma = 0.997", "gamma = 0.5")
    assert repertory.load(run).value(seen) == value
    with pytest.raises(InputError, match="reward_clip cannot change"):
        repertory.resume(run, serial=True, settings={"algorithm.reward_clip": 1, "stop.updates": 70})


def test_a_fit_that_can_make_no_update_fails(tmp_path):
    run = train(tmp_path / "a", {"algorithm.max_lag": 0, "actors.count": 1}, env="cues:Cue")
    stage = Stage(run.path, build_experiment(read_settings(run.path / "config.toml")))
    with closing(stage.server):  # the actor's last, short unrolls
        stage.client.channel.call(Sample("unrolls", stage.status().tables["unrolls"].size))
    with pytest.raises(repertory.RunError, match="too little for one update"):
        fit(run.path, 1, tmp_path / "b", {})
