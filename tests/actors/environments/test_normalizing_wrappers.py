import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from gymnasium.wrappers.utils import RunningMeanStd

from actors.environments.ids import GIVEN
from actors.environments.vector import Environments
from protocol.formats.spaces import Reading
from protocol.settings import EnvSettings
from repertory import InputError
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings

REPLACING = Reading(replaces=("observations", "rewards"))
BARE = ([100, 200], 50)


class Levels(gymnasium.Env):
    """Shows 100, 200 and so on, and pays 50."""

    observation_space = spaces.Box(0, 1e6, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.level = 100
        return np.float32([self.level]), {}

    def step(self, action):
        self.level += 100
        return np.float32([self.level]), 50.0, False, False, {}


class Monitor(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, float(reward), terminated, truncated, info | {"seen": True}


class ClipsInStep(gymnasium.Wrapper):
    def step(self, action):
        observation, *rest = self.env.step(action)
        return observation.clip(-5, 5, out=observation), *rest


class Foreign(gymnasium.Wrapper):
    def __init__(self, env, scales):
        super().__init__(env)
        self.returns = RunningMeanStd()
        self.scales = scales

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.returns.update(np.array([reward]))
        return observation, reward / self.returns.var**0.5 if self.scales else reward, *rest


class HandmadeNormalizer(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean, self.count = 0.0, 0

    def observation(self, observation):
        self.count += 1
        self.mean += (observation - self.mean) / self.count
        return observation - self.mean


def mapped(env, function):
    return wrappers.TransformObservation(env, function, env.observation_space)


def as_in_cleanrl():
    env = mapped(NormalizeObservation(wrappers.RecordEpisodeStatistics(Levels())), lambda seen: np.clip(seen, -10, 10))
    return wrappers.TransformReward(NormalizeReward(env), lambda reward: np.clip(reward, -10, 10))


def in_vector_wrappers(num_envs):
    env = wrappers.vector.NormalizeObservation(SyncVectorEnv([Levels] * num_envs))
    return wrappers.vector.ClipReward(wrappers.vector.NormalizeReward(env), -10, 10)


def first_step(name, reading=REPLACING, **settings):
    """The newest value of the first two observations, and the reward between them."""
    environments = Environments(EnvSettings(id=name, **settings), 2, reading=reading)
    environments.reset(np.random.SeedSequence(0))
    row = environments.step(np.zeros(2, int))
    return [row["observation"][0, -1], environments.situation.observation[0, 0, -1]], row["reward"][0]


@pytest.fixture
def given(monkeypatch):
    def add(creator):
        monkeypatch.setitem(GIVEN, "script:make", creator)
        return "script:make"

    return add


@pytest.mark.parametrize(
    "make",
    [
        as_in_cleanrl,
        lambda: Monitor(wrappers.FrameStackObservation(NormalizeObservation(Levels()), 3)),
        lambda: Monitor(NormalizeReward(NormalizeObservation(Levels()))),
        lambda: Foreign(Levels(), scales=False),
    ],
    ids=["clipped", "stacked", "monitored", "statistics that change nothing"],
)
def test_a_users_function_gives_the_bare_values(given, make):
    assert first_step(given(make)) == BARE


def test_named_wrappers_give_way_unless_the_run_began_with_them():
    named = {"wrappers": ("NormalizeObservation", "NormalizeReward")}
    assert first_step(f"{__name__}:Levels", **named) == BARE
    observations, reward = first_step(f"{__name__}:Levels", Reading(), **named)
    assert max(observations) < 2 and reward != 50


@pytest.mark.parametrize(
    "options",
    [
        {"entry_point": Levels, "additional_wrappers": (NormalizeObservation.wrapper_spec(),)},
        {"vector_entry_point": in_vector_wrappers},
        {
            "entry_point": as_in_cleanrl,
            "vector_entry_point": lambda num_envs: SyncVectorEnv([as_in_cleanrl] * num_envs),
        },
    ],
    ids=["in the spec", "vector wrappers", "inside the vector form"],
)
def test_a_registered_id_gives_the_bare_values(monkeypatch, options):
    monkeypatch.setitem(gymnasium.registry, "Levels-v0", EnvSpec("Levels-v0", **options))
    assert first_step("Levels-v0") == BARE


def test_frozen_statistics_are_a_fixed_function_and_stay(given):
    def make():
        env = NormalizeObservation(Levels())
        env.obs_rms.mean[:], env.obs_rms.var[:], env.update_running_mean = 100, 100, False
        return mapped(env, lambda seen: seen.clip(-5, 5))

    assert first_step(given(make)) == ([0, 5], 50)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: mapped(NormalizeObservation(Levels()), np.tanh), "TransformObservation changes the observations"),
        (lambda: wrappers.TransformReward(NormalizeReward(Levels()), lambda r: r - 0.1), "TransformReward changes"),
        (lambda: ClipsInStep(NormalizeObservation(Levels())), "ClipsInStep changes the observations"),
        (lambda: Foreign(Levels(), scales=True), "Foreign learns statistics.*normalize_rewards"),
        (lambda: HandmadeNormalizer(Levels()), "HandmadeNormalizer learns statistics.*normalize_observations"),
    ],
)
def test_what_cannot_give_way_is_refused_by_name(given, make, cause):
    with pytest.raises(InputError, match=cause):
        first_step(given(make))


def test_a_new_run_says_what_gave_way_and_refuses_it_where_its_own_normaliser_is_off(given):
    env = {"env.id": given(as_in_cleanrl)}
    (task,) = build_experiment(read_settings("ppo", env)).tasks
    assert "NormalizeObservation, TransformObservation, NormalizeReward, TransformReward" in task.notices[0]
    for setting in ("algorithm.normalize_observations", "algorithm.normalize_rewards"):
        with pytest.raises(InputError, match=f"{setting} = true"):
            build_experiment(read_settings("dqn", env | {setting: False}))
