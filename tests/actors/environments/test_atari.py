"""A loaded agent sees a plain Atari game as `dqn-atari` saw it in training, and videos show the real screen."""

import sys
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from msgspec.structs import replace

import repertory
from actors.environments.vector import Environments
from protocol.formats.spaces import Reading
from protocol.settings import EnvSettings, Wrapper
from repertory._api.evaluation import record_episode
from repertory._launch.config import read_settings
from repertory._launch.defaults import read_new_settings


def side_by_side(game, steps, **kwargs):
    """Play one random game in the preset's environment and in a plain one. Yields the former, and the plain screen."""
    settings = read_settings("dqn-atari", {"env.id": f"ALE/{game}-v5"}).env
    trained_on = Environments(replace(settings, kwargs=settings.kwargs | kwargs), 1)
    trained_on.reset(np.random.SeedSequence(0))
    plain = gymnasium.make(settings.name)
    # The emulator's own seed decides which actions stick.
    plain.unwrapped.ale.setInt("random_seed", int(np.random.SeedSequence(0).generate_state(1)[0] >> 1))
    plain.unwrapped.load_game()
    screen, _ = plain.reset()
    for action in np.random.default_rng(0).integers(plain.action_space.n, size=steps):
        yield trained_on, screen
        screen = plain.step(action)[0]
        trained_on.step(action[None])


@pytest.mark.parametrize(
    ("game", "kwargs"),
    [
        pytest.param("Breakout", {}),
        pytest.param("Seaquest", {"img_height": 84, "img_width": 84}, marks=pytest.mark.slow),
        pytest.param("AirRaid", {"grayscale": False}, marks=pytest.mark.slow),
    ],
)
def test_a_plain_screen_shrinks_to_exactly_the_frame_that_actors_see(game, kwargs):
    for trained_on, screen in side_by_side(game, 60, **kwargs):
        frame = trained_on.observations.one(screen)["observation"]
        np.testing.assert_array_equal(frame, trained_on.situation.observation[:, -1])


@pytest.mark.slow
def test_a_run_is_loaded_to_see_the_stacks_of_its_training_and_is_filmed_in_colour(tmp_path):
    changes = {"actors.environments": 1, "algorithm.chunk_length": 10, "replay.min_size": 10, "learner.batch_size": 4}
    changes |= {"stop.updates": 2, "evaluation.episodes": 0, "evaluation.max_steps": 20}
    run = repertory.train("dqn-atari", out=tmp_path, settings=changes, serial=True)
    agent, seen = repertory.load(run), []
    agent._policy._policy.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numpy()))
    for trained_on, screen in side_by_side("Pong", 60, render_mode="rgb_array"):
        assert agent.act(screen) in range(6)
        np.testing.assert_array_equal(seen[-1], trained_on.situation.observation)
        np.testing.assert_array_equal(trained_on.render(), screen)
    assert len({stack.tobytes() for stack in seen}) > 40

    picture = record_episode(run.path, "latest", 0).frames[-1]
    assert picture.size == (160, 210)
    assert picture.getpixel((0, 100)) == tuple(screen[100, 0])


PREPROCESSING = Reading(preprocesses_atari=True)
STACK = Wrapper(name="FrameStackObservation", kwargs={"stack_size": 3})


def started(reading=PREPROCESSING, name="ALE/Breakout-v5", **settings):
    environments = Environments(EnvSettings(id=name, **settings), 1, reading=reading)
    environments.reset(np.random.SeedSequence(0))
    return environments


def plain_pong():
    return gymnasium.make("ale_py:ALE/Pong-v5")


def stacked_pong():
    return gymnasium.wrappers.FrameStackObservation(plain_pong(), 2)


@pytest.mark.parametrize("kwargs", [{}, {"maxpool": False, "img_height": 42, "img_width": 42, "use_fire_reset": False}])
def test_a_wrapper_that_changes_nothing_gives_the_rows_of_the_vector_environment(kwargs):
    kwargs = kwargs | {"noop_max": 0, "repeat_action_probability": 0.0}
    native, wrapped = started(kwargs=kwargs), started(kwargs=kwargs, wrappers=("OrderEnforcing",))
    for action in np.random.default_rng(0).integers(4, size=(40, 1)):
        np.testing.assert_equal(wrapped.step(action), native.step(action))


def test_a_wrapped_game_starts_after_a_random_number_of_frames():
    (env,) = started(wrappers=("OrderEnforcing",)).vector.envs
    starts = {env.reset()[1]["episode_frame_number"] for _ in range(8)}
    assert len(starts) > 3 and max(starts) <= 30


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ({"wrappers": (STACK,)}, (84, 84, 3)),
        ({"wrappers": (STACK,), "kwargs": {"grayscale": False}}, (84, 84, 9)),
        ({"wrappers": ("GrayscaleObservation",)}, (84, 84, 1)),
        ({"name": f"{__name__}:plain_pong"}, (84, 84, 1)),
        ({"name": "ale_py:PongNoFrameskip-v4"}, (84, 84, 1)),
        ({"kwargs": {"obs_type": "ram"}}, (128,)),
        ({"wrappers": ("OrderEnforcing",), "reading": Reading()}, (210, 160, 3)),
    ],
)
def test_screens_shrink_around_any_wrapper_and_an_agent_takes_what_the_wrappers_give(settings, shape):
    environments = started(**settings)
    (env,) = environments.vector.envs
    given = (env.env if environments.atari else env).step(1)[0]
    frame = environments.observations.many(np.array([env.observation(given) if environments.atari else given]))
    assert frame["observation"].shape == (1, *shape)
    np.testing.assert_equal(environments.observations.one(given), frame)


@pytest.mark.parametrize("wrappers", [(), ("OrderEnforcing",)])
@pytest.mark.parametrize("option", ["episodic_life", "life_loss_info"])
def test_each_lost_life_stops_bootstrapping_and_the_episode_is_the_whole_game(wrappers, option):
    assert lost_lives(started(kwargs={option: True}, wrappers=wrappers)) == 5


def lost_lives(environments):
    discounts = []
    while not environments.ended[0]:
        discounts.append(environments.step(np.ones(1, int))["discount"][0])
    return discounts.count(0)


def test_atari_preprocessing_is_not_done_twice_and_is_scored_by_whole_games(monkeypatch):
    crop = SimpleNamespace(resize=lambda image, size, interpolation: image[: size[1], : size[0]], INTER_AREA=None)
    monkeypatch.setitem(sys.modules, "cv2", crop)
    own = Wrapper(name="AtariPreprocessing", kwargs={"screen_size": 64, "noop_max": 0, "terminal_on_life_loss": True})
    environments = started(kwargs={"img_height": 42, "img_width": 42}, wrappers=(own,))
    environments.step(np.ones(1, int))
    assert environments.situation.observation.shape == (1, 1, 64, 64, 1)
    assert environments.vector.envs[0].unwrapped.ale.getEpisodeFrameNumber() == 4
    assert (lost_lives(environments), environments.time_limit) == (5, 27_000)


@pytest.mark.parametrize(
    ("preset", "changes", "history"),
    [
        ("ppo", {"env.id": "ALE/Pong-v5"}, 4),
        ("dqn-cartpole", {"env.id": f"{__name__}:plain_pong"}, 4),
        ("ppo", {"env.id": "ALE/Pong-v5", "env.history": 1}, 1),
        ("ppo", {"env.id": f"{__name__}:stacked_pong"}, 1),
        ("dqn-atari", {"env.wrappers": [{"name": STACK.name, "kwargs": STACK.kwargs}]}, 1),
        ("ppo", {"env.id": "CartPole-v1"}, 1),
    ],
)
def test_atari_gets_one_stack_of_frames_under_any_preset(preset, changes, history):
    assert read_new_settings(preset, changes)[0].env.history == history


def test_a_game_takes_a_time_limit_and_the_arguments_of_its_single_form():
    settings = EnvSettings(id="ALE/Breakout-v5", kwargs={"max_episode_steps": 2, "mode": 4, "obs_type": "grayscale"})
    games = Environments(settings, 1, reading=Reading(preprocesses_atari=True))
    games.reset(np.random.SeedSequence(0))
    assert [games.step(np.zeros(1, np.int64))["last"][0] for _ in range(3)] == [False, False, True]
    assert games.situation.observation.shape == (1, 1, 84, 84, 1)
    with pytest.raises(repertory.InputError, match=r"env.kwargs.mode is 77, and this game has \[0, 4, 8"):
        Environments(replace(settings, kwargs={"mode": 77}), 1, reading=Reading(preprocesses_atari=True))
