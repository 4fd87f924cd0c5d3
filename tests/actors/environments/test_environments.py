import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from actors.environments.spaces.observations import Observations
from actors.environments.trial import describe
from actors.environments.vector import Environments
from protocol.formats.spaces import Reading
from protocol.settings import EnvSettings
from repertory import InputError

SEED = np.random.SeedSequence(0)


def encoder_for(space, channels):
    return Observations(space, EnvSettings(channels=channels), Reading()).encoders["observation"]


def test_an_action_space_that_starts_at_minus_one_gets_its_own_numbers():
    environments = Environments(EnvSettings(id="games:Counting-v0", kwargs={"start": -1}), 3)
    environments.reset(SEED)
    assert environments.step(np.arange(3))["action"].tolist() == [0, 1, 2]
    assert [env.unwrapped.action for env in environments.vector.envs] == [-1, 0, 1]


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(5, start=2),
        spaces.Box(-1, 1, (), np.float64),
        spaces.Box(-1, 1, (2, 3), np.float64),
        spaces.MultiDiscrete([2, 3]),
        spaces.MultiBinary(4),
        spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
        spaces.Dict(a=spaces.Discrete(3), b=spaces.Dict(c=spaces.Box(0, 1, (2, 2)))),
        spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
    ],
    ids=str,
)
def test_observations_are_flattened_as_gymnasium_does_for_actors_and_agents_alike(space):
    environments = Environments(EnvSettings(id="games:Noise-v0", kwargs={"space": space}), 1)
    environments.reset(SEED)
    first, _ = gymnasium.make("games:Noise-v0", space=space).reset(seed=int(SEED.generate_state(1)[0] >> 1))
    expected = spaces.flatten(space, first).astype(np.float32)[None]
    np.testing.assert_array_equal(environments.situation.observation[:, 0], expected, strict=True)
    np.testing.assert_array_equal(environments.observations.one(first)["observation"], expected, strict=True)


@pytest.mark.parametrize(("shape", "channels"), [((8, 9, 3), "auto"), ((4, 5, 12), "last")])
def test_an_image_gives_the_same_frame_in_either_channel_order(shape, channels):
    image = np.random.default_rng(0).integers(0, 255, shape, np.uint8)
    moved = np.moveaxis(image, -1, 0)
    last = encoder_for(spaces.Box(0, 255, shape, np.uint8), channels)
    first = encoder_for(spaces.Box(0, 255, moved.shape, np.uint8), channels.replace("last", "first"))
    np.testing.assert_array_equal(last.one(image), image[None])
    np.testing.assert_array_equal(first.one(moved), image[None])
    assert first.part.scale == 1 / 255


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"id": "CartPol-v1"}, "Did you mean 'CartPole-v1'"),
        ({"id": "MinAtar/Brekout-v1"}, "Did you mean 'MinAtar/Breakout-v1'"),
        ({"id": "Hopper-v2"}, "cannot be built: .* moved to the gymnasium-robotics project"),
        ({"id": "gmes:Probe-v0"}, "no module 'gmes'"),
        ({"id": ".games:Probe"}, "no module '.games'"),
        ({"id": "maze.py"}, "Write maze:NAME, with the NAME of its class or function$"),
        ({"id": "games.py:Probe"}, "Write games:Probe$"),
        ({"id": "./maze.py:Maze"}, "Write maze:Maze$"),
        ({"id": "../envs/maze:Maze"}, "Write maze:Maze, and add ../envs to PYTHONPATH$"),
        ({"id": "CartPole-v1", "wrappers": ["./mine.py:Clip"]}, "wrapper .* Write mine:Clip$"),
        ({"id": "games:Prob-v0"}, "Did you mean 'Probe-v0'"),
        ({"id": "CartPole-v1", "kwargs": {"gravty": 1}}, "gravty"),
        (
            {"id": "games:Noise-v0", "kwargs": {"space": spaces.Sequence(spaces.Discrete(2))}},
            "no part that a policy can take",
        ),
    ],
)
def test_what_is_unsupported_is_refused_with_the_cause(settings, cause):
    with pytest.raises(InputError, match=cause):
        describe(EnvSettings(**settings))


def test_minatar_is_an_image_of_bits():
    task = describe(EnvSettings(id="MinAtar/Breakout-v1"))
    assert (task.frame.shape, task.actions, task.stored_frame_bytes) == ((10, 10, 4), 3, 50)


def test_atari_scores_are_unclipped():
    environments = Environments(EnvSettings(id="ALE/SpaceInvaders-v5", history=4), 2)
    environments.reset(SEED)
    rewards = [environments.step(np.array([1, 1]))["reward"] for _ in range(150)]
    assert environments.situation.observation.shape == (2, 4, 84, 84, 1)
    assert np.max(rewards) >= 5
    np.testing.assert_array_equal(environments.scores, np.sum(rewards, 0))


def test_a_plain_atari_screen_shrinks_to_what_the_actors_see():
    environments = Environments(EnvSettings(id="ALE/Pong-v5", kwargs={"noop_max": 0}), 1)
    environments.reset(SEED)
    plain = gymnasium.make("ALE/Pong-v5")
    plain.reset(seed=0)
    for _ in range(5):
        screen = plain.step(0)[0]
        environments.step(np.zeros(1, int))
    difference = (
        environments.observations.one(screen)["observation"].astype(int) - environments.situation.observation[:, 0]
    )
    assert np.mean(np.abs(difference) <= 1) > 0.98
