"""A loaded agent sees a plain Atari game as `dqn-atari` saw it in training, and videos show the real screen."""

import gymnasium
import numpy as np
import pytest
from msgspec.structs import replace

import repertory
from actors.environments.vector import Environments
from repertory._commands.eval import record_episode
from repertory._launch.config import read_settings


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
    agent._policy._network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numpy()))
    for trained_on, screen in side_by_side("Pong", 60, render_mode="rgb_array"):
        assert agent.act(screen) in range(6)
        np.testing.assert_array_equal(seen[-1], trained_on.situation.observation)
        np.testing.assert_array_equal(trained_on.render(), screen)
    assert len({stack.tobytes() for stack in seen}) > 40

    picture = record_episode(run.path, "latest", 0).frames[-1]
    assert picture.size == (160, 210)
    assert picture.getpixel((0, 100)) == tuple(screen[100, 0])
