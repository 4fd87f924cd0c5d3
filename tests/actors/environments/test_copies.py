from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from actors.environments.copies import Copies
from actors.environments.ids import GIVEN
from actors.environments.info_columns import InfoColumns
from actors.environments.vector import make_vector
from protocol.formats.run_folder import RunFolder
from protocol.settings import EnvSettings
from repertory import InputError, RunError
from repertory._launch.config import parse_changes, read_settings

ACTIONS = np.zeros(2, int)


class Plain:
    """No gymnasium.Env. Observes its step count, unless it has a `result` to return. Action 1 raises."""

    observation_space = spaces.Discrete(9)
    action_space = spaces.Discrete(2)

    def __init__(self, result=None, config=None):
        self.result = result
        self.size = config.pop("size") if config else 0
        self.closes = 0

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        if action:
            raise OSError("the simulator fell over")
        self.steps += 1
        return self.result or (self.steps, np.ones(1), False, False, {})

    def close(self):
        self.closes += 1
        raise OSError("cannot close")


@pytest.fixture
def plain(monkeypatch):
    monkeypatch.setitem(GIVEN, "script:Plain", Plain)

    def make(**kwargs):
        vector = make_vector(EnvSettings(id="script:Plain", kwargs=kwargs), 2, 1)
        vector.reset(seed=[1, 2])
        return vector

    return make


def test_copies_give_what_gymnasiums_vector_environment_gives():
    build = partial(gymnasium.make, "Blackjack-v1")
    ours, theirs = Copies("Blackjack-v1", build, 2), gymnasium.vector.SyncVectorEnv([build] * 2)
    np.testing.assert_equal(ours.reset(seed=[1, 2])[0], theirs.reset(seed=[1, 2])[0])
    for actions in np.random.default_rng(0).integers(2, size=(50, 2)):
        np.testing.assert_equal(ours.step(actions)[:4], theirs.step(actions)[:4])


def test_a_plain_class_gets_its_own_kwargs_and_a_time_limit_and_may_pay_an_array(plain):
    vector = plain(config={"size": 3}, max_episode_steps=1)
    _, reward, _, truncated, _ = vector.step(ACTIONS)
    assert (reward.tolist(), truncated.tolist()) == ([1, 1], [True, True])
    assert [env.get_wrapper_attr("size") for env in vector.envs] == [3, 3]


@pytest.mark.parametrize("limit", [None, 5])
@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ((0, 0.0, False, {}), "old gym API"),
        ((9, 0.0, False, False, {}), "gave 9 in its observation"),
        (([0, 1], 0.0, False, False, {}), r"of shape \(2,\)"),
        ((0, [1, 2], False, False, {}), "as `reward`"),
    ],
)
def test_a_broken_contract_is_refused_by_name(plain, result, cause, limit):
    with pytest.raises(InputError, match=f"'script:Plain' .*{cause}"):
        plain(result=result, max_episode_steps=limit).step(ACTIONS)


def test_a_copy_that_raises_is_rebuilt_until_its_third_error_and_each_is_closed_once(plain, caplog):
    vector = plain()
    built = list(vector.envs)
    for step in (1, 2):
        observation, reward, _, _, info = vector.step(np.array([0, 1]))
        assert (observation.tolist(), reward.tolist(), info["broken"].tolist()) == ([step, 0], [1, 0], [False, True])
        built.append(vector.envs[1])
    assert "fell over" in caplog.text
    with pytest.raises(OSError, match="fell over"):
        vector.step(np.array([0, 1]))
    vector.close()
    assert [env.closes for env in built] == [1, 1, 1, 1]


def test_a_copy_that_no_rebuild_helps_raises_its_error_and_logs_no_tracebacks(caplog):
    class LacksItsMap(Plain, gymnasium.Env):
        def reset(self, *, seed=None, options=None):
            raise FileNotFoundError("map.png")

        def close(self):
            pass

    with pytest.raises(FileNotFoundError, match=r"map\.png"):
        Copies("script:LacksItsMap", LacksItsMap, 2).reset()
    assert not caplog.text


def test_a_second_copy_that_fails_to_build_names_the_setting_and_closes_the_first():
    first = Plain()
    with pytest.raises(RunError, match=r"IndexError.* set env\.instances = 1"):
        Copies("script:Alone", [first].pop, 2)
    assert first.closes == 1


def test_wrappers_apply_in_order():
    wrappers = ["NormalizeObservation", {"name": "FrameStackObservation", "kwargs": {"stack_size": 3}}]
    env = {"id": "gymnasium.envs.classic_control:CartPoleEnv", "wrappers": wrappers}
    vector = make_vector(read_settings({"env": env}).env, 1, 1)
    assert vector.reset(seed=[0])[0].shape == (1, 3, 4)
    assert type(vector.envs[0].env).__name__ == "NormalizeObservation"


def test_none_and_numpy_numbers_survive_the_config_file(tmp_path):
    changes = parse_changes(["env.kwargs.a=None", "env.kwargs.b='None'"]) | {"env.kwargs.c": [None, np.float32(0.5)]}
    folder = RunFolder(tmp_path)
    folder.write_config(read_settings({"preset": "dqn-cartpole", "seed": np.int64(3)}, changes))
    stored = read_settings(folder.config)
    assert (stored.seed, stored.env.kwargs) == (3, {"a": None, "b": "None", "c": [None, 0.5]})


def test_statistics_are_each_copys_own_and_fit_a_message():
    many = {"x" * 300: 1, "text": "no"} | {f"s{number}": number for number in range(70)}
    columns = InfoColumns("any", [], 2)
    columns.take({"copies": [{"is_success": True, "statistics": many}, {"statistics": {"s0": 0.8}}]}, np.ones(2, bool))
    first, second = columns.statistics(np.arange(2), np.ones(2))
    assert (len(first), first["is_success"], first["x" * 256], second) == (64, 1, 1, {"s0": 0.8})
