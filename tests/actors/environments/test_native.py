"""An id's native vector form plays as its copies do, and each says what time limit it has."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers import TimeLimit

from actors.environments.batched import gymnasium_environments
from actors.environments.trial import describe
from actors.environments.vector import Environments
from actors.environments.wrapper_stack import layers
from protocol.formats.spaces import Reading
from protocol.settings import EnvSettings, Wrapper
from repertory import InputError

SEED = np.random.SeedSequence(0)
ID = "NativeTest-v0"


class Single(gymnasium.Env):
    observation_space = spaces.Dict(room=spaces.Discrete(3), speed=spaces.Box(0, 1, (2,)))
    action_space = spaces.Discrete(2)

    def __init__(self, pay=0.0):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        return {"room": 0, "speed": np.zeros(2)}, {}

    def step(self, action):
        return self.reset()[0], self.pay, False, False, {}


class Masked(Single):
    def action_masks(self):
        return [False, True]


class Batched(VectorEnv):
    """It swallows arguments that it does not know. Its steps give `results` in place of their own."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012
    single_observation_space, single_action_space = Single.observation_space, Single.action_space

    def __init__(self, num_envs, results=None, **ignored):
        self.num_envs = num_envs
        self.results = results or {}
        self.observation_space = batch_space(Single.observation_space, num_envs)
        self.action_space = batch_space(Single.action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        return {"room": np.zeros(self.num_envs, int), "speed": np.zeros((self.num_envs, 2))}, {}

    def step(self, actions):
        no = np.zeros(self.num_envs, bool)
        own = self.reset()[0] | {"reward": np.zeros(self.num_envs), "terminated": no} | self.results
        return own, own["reward"], own["terminated"], no, {}


class BatchedMasked(Batched):
    def action_masks(self):
        return np.tile([False, True], (self.num_envs, 1))


@pytest.fixture
def register():
    def add(single, vector, **options):
        gymnasium.register(ID, single, vector_entry_point=vector, **options)
        return ID

    yield add
    del gymnasium.registry[ID]


def episode_length(environments, most):
    """The steps until the first copy's episode ends, under a rule that balances CartPole. None after `most`."""
    environments.reset(SEED)
    for step in range(1, most + 1):
        seen = environments.situation.observation[:, 0]
        environments.step((seen[:, :4] @ [0.1, 0.5, 10, 2] > 0).astype(int))
        if environments.ended[0]:
            return step
    return None


@pytest.mark.parametrize(
    ("single", "vector"),
    [
        (None, BatchedMasked),
        (None, lambda num_envs: VectorWrapper(BatchedMasked(num_envs))),
        (None, lambda num_envs: VectorWrapper(SyncVectorEnv([Masked] * num_envs))),
        (Masked, Batched),
    ],
    ids=["its own", "under a wrapper", "of its copies", "only the single form has them"],
)
def test_an_id_with_a_vector_form_keeps_its_masks(register, single, vector):
    settings = EnvSettings(id=register(single, vector))
    environments = gymnasium_environments(settings, describe(settings, Reading(form="unknown")), 2)
    environments.reset(SEED)
    assert environments.step(np.ones(2, int))["legal"].tolist() == [[False, True]] * 2


def test_a_vector_form_is_played_where_nothing_speaks_against_it(register):
    settings = EnvSettings(id=register(Single, Batched))
    environments = gymnasium_environments(settings, describe(settings, Reading(form="unknown")), 2)
    assert isinstance(layers(environments.vector)[-1], Batched)


@pytest.mark.parametrize(
    ("results", "cause"),
    [
        ({"room": [0, 3]}, r"gave 3 in its observation\['room'\]"),
        ({"room": [0]}, "one for each of its 2 copies"),
        ({"speed": [[0], [0]]}, r"of shape \(1,\)"),
        ({"reward": 1.0}, "gave 1.0 as `reward`"),
        ({"terminated": [[True, False]] * 2}, "as `terminated`"),
    ],
)
def test_a_vector_forms_results_are_checked(register, results, cause):
    environments = Environments(EnvSettings(id=register(None, Batched), kwargs={"results": results}), 2)
    environments.reset(SEED)
    with pytest.raises(InputError, match=f"{ID}.*{cause}"):
        environments.step(np.zeros(2, int))


def test_a_limit_and_an_argument_that_the_vector_form_would_swallow_take_effect(register):
    name = register(Single, Batched, max_episode_steps=3)
    assert episode_length(Environments(EnvSettings(id=name), 2), 9) == 3
    environments = Environments(EnvSettings(id=name, kwargs={"pay": 2.0, "max_episode_steps": -1}), 2)
    assert episode_length(environments, 9) is None
    assert environments.scores.tolist() == [18, 18]


@pytest.mark.parametrize("wrappers", [(), ("OrderEnforcing",)])
@pytest.mark.parametrize(("given", "limit"), [(-1, None), (None, 200), (7, 7)])
def test_max_episode_steps_means_the_same_in_both_forms(wrappers, given, limit):
    environments = Environments(
        EnvSettings(id="CartPole-v0", kwargs={"max_episode_steps": given}, wrappers=wrappers), 1
    )
    assert episode_length(environments, 520) == environments.time_limit == limit


def test_a_vector_form_without_a_single_one_can_lose_its_limit(register):
    name = register(None, gymnasium.spec("CartPole-v1").vector_entry_point, max_episode_steps=5)
    environments = Environments(EnvSettings(id=name, kwargs={"max_episode_steps": -1}), 1)
    assert episode_length(environments, 520) is environments.time_limit is None


@pytest.mark.parametrize("name", ["CartPole-v1", "Acrobot-v1", f"{__name__}:Single"])
def test_a_limit_of_no_steps_is_refused(name):
    with pytest.raises(InputError, match="max_episode_steps must be a positive integer"):
        describe(EnvSettings(id=name, kwargs={"max_episode_steps": 0}))


def limited_inside():
    return gymnasium.Wrapper(TimeLimit(Single(), 30_000))


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({"id": f"{__name__}:Single"}, None),
        ({"id": f"{__name__}:limited_inside"}, 30_000),
        ({"id": "Acrobot-v1", "wrappers": (Wrapper(name="TimeLimit", kwargs={"max_episode_steps": 9}),)}, 9),
        ({"id": "ALE/Pong-v5"}, 27_000),
        ({"id": "ALE/Pong-v5", "kwargs": {"frameskip": 2}, "wrappers": ("OrderEnforcing",)}, 54_000),
        ({"id": "ALE/Pong-v5", "kwargs": {"max_episode_steps": 50}}, 50),
    ],
)
def test_the_time_limit_is_found_wherever_it_is_declared(settings, limit):
    with closing(Environments(EnvSettings(**settings), 1, reading=Reading(preprocesses_atari=True))) as environments:
        assert environments.time_limit == limit
