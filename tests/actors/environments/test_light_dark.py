from functools import cache

import numpy as np
import pytest

from actors.environments.builtin.light_dark import curves, despot, rules
from actors.environments.builtin.light_dark.belief import Belief
from actors.environments.builtin.light_dark.rules import Robot, Scene
from actors.environments.builtin.light_dark.task import LightDark

SCENE = Scene(0, 0, 0, 4, 4)
NO_NOISE = np.zeros((20, 60, 2))


def straight(*headings):
    """The paths of macro-actions that go straight along these headings, in radians."""
    ends = np.stack([np.cos(headings), np.sin(headings)], axis=1)
    return curves.paths(np.concatenate([ends, 2 * ends, 3 * ends], axis=1))


def test_scenes_keep_the_start_the_goal_and_the_light_apart():
    random = np.random.default_rng(0)
    x, y, goal_x, goal_y, light = scenes = np.array([rules.draw_scene(random) for _ in range(500)]).T
    assert 3.9 < abs(scenes).max() <= 4
    assert min(np.hypot(x - goal_x, y - goal_y).min(), abs(x - light).min(), abs(goal_x - light).min()) >= 4


def test_moving_the_mean_on_to_the_goal_and_stopping_blind_succeeds_as_often_as_the_gaussian_says():
    random, successes = np.random.default_rng(0), 0
    for _ in range(10_000):
        robot = Robot(random)
        way = np.subtract(robot.scene[2:4], robot.scene[:2])
        pairs = int(np.ceil(np.hypot(*way)))  # a zigzag covers any distance with moves of 0.5
        headings = np.arctan2(way[1], way[0]) + np.tile([1, -1], pairs) * np.arccos(np.hypot(*way) / pairs)
        robot.follow(0.5 * np.cumsum([np.cos(headings), np.sin(headings)], axis=1).T)
        successes += robot.stop() == 100
    assert successes / 10_000 == pytest.approx(0.1175, abs=0.01)


def test_only_the_light_shows_the_position_and_move_60_loses():
    robot = Robot(np.random.default_rng(0))
    robot.scene, robot.position = SCENE, np.array([0.1, 0.0])
    seen, reward = robot.follow(straight(0)[0])
    assert np.isnan(seen[:7]).all() and seen[7] == pytest.approx([4.1, 0], abs=0.35) and seen[7, 1] != 0
    assert reward == pytest.approx(-0.8)
    robot.moves = 56
    seen, reward = robot.follow(straight(0)[0])
    assert (len(seen), reward, robot.position[0]) == pytest.approx((4, -100.3, 6.1))


def test_a_curve_is_eight_moves_of_equal_length_along_it_whatever_its_scale():
    params = np.random.default_rng(0).normal(size=(50, 6))
    paths = curves.paths(params)
    assert np.linalg.norm(np.diff(paths, axis=1, prepend=0), axis=2) == pytest.approx(0.5)
    assert curves.paths(7 * params) == pytest.approx(paths, abs=1e-6)
    # Unevenly spaced control points on a line, a quarter circle of length 4, and no curve at all.
    line, arc, nothing = curves.paths(np.array([[0, 0.1, 0, 0.2, 0, 5], [0.5523, 0, 1, 0.4477, 1, 1], [0] * 6]))
    assert line == pytest.approx(np.outer(np.arange(1, 9), [0, 0.5]), abs=1e-6)
    assert np.linalg.norm(arc - [0, 8 / np.pi], axis=1) == pytest.approx(8 / np.pi, abs=0.01)
    assert np.isfinite(nothing).all()


def test_darkness_rules_particles_out_and_a_sighting_finds_the_robot():
    belief = Belief(SCENE, np.random.default_rng(0))
    belief.update(straight(0)[0], np.full((8, 2), np.nan))
    assert belief.draw(500)[:, 0].max() < 3.7 and belief.mean[0] < 3.2
    belief.update(straight(0)[0, :1], np.array([[3.9, 0.5]]))
    assert belief.mean == pytest.approx([3.9, 0.5], abs=0.15)


def test_the_belief_recovers_when_all_its_particles_die():
    belief = Belief(SCENE, np.random.default_rng(0))
    belief.update(straight(0)[0, :1], np.array([[4.0, 30.0]]))
    assert belief.mean == pytest.approx([4, 30], abs=0.05)
    belief.update(np.array([[0.0, 0.5]]), np.full((1, 2), np.nan))
    assert abs(belief.draw(100)[:, 0] - 4).min() > 0.3


@pytest.mark.parametrize(
    ("start", "moves_left", "choice", "value"),
    [
        ((0, 4.4), 60, despot.STOP, 100),
        ((0, 0), 60, 1, 100 * 0.98**8 - 5 * (1 - 0.98**8)),
        ((0, 0), 8, 0, -100 * 0.98**7 - 5 * (1 - 0.98**7)),  # the eighth move would be the sixtieth
    ],
)
@pytest.mark.slow  # compiles the planner
def test_the_planner_finds_the_value_of_a_known_position(start, moves_left, choice, value):
    problem = despot.Problem(SCENE, moves_left, straight(0, np.pi / 2), np.full((20, 2), start, float), NO_NOISE)
    assert despot.plan(problem, 50)[:2] == (choice, pytest.approx(value))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow  # compiles the planner
def test_with_expansions_enough_the_planner_equals_a_full_search_of_its_scenarios(seed):
    random, scene = np.random.default_rng(seed), Scene(0, 0, 0, 4, 2)
    paths = np.concatenate([straight(0, np.pi, np.pi / 2), curves.paths(random.normal(size=(1, 6)))])
    starts, noise = random.normal(0, 0.7, (20, 2)), random.normal(0, 0.1, (20, 60, 2))

    @cache
    def best(scenarios, taken):
        """Summed over the scenarios."""
        moves, at = 8 * len(taken), starts + sum(paths[macro, -1] for macro in taken)
        stop = sum(100 if np.hypot(*(at[one] - scene[2:4])) <= 0.5 else -100 for one in scenarios)
        wander = sum(-0.1 * 0.98**move for move in range(27 - moves)) - 100 * 0.98 ** (27 - moves)
        values = [stop, wander * len(scenarios)]
        for macro in range(len(paths) if moves + 8 < 28 else 0):
            groups = {}
            for one in scenarios:
                points = at[one] + paths[macro]
                cells = np.floor((points + noise[one, moves : moves + 8]) / 0.5)
                key = tuple(tuple(cells[move]) if abs(points[move, 0] - 2) <= 0.3 else "dark" for move in range(8))
                groups.setdefault(key, []).append(one)
            later = sum(best(tuple(group), (*taken, macro)) for group in groups.values())
            values.append(-5 * (1 - 0.98**8) * len(scenarios) + 0.98**8 * later)
        return max(values)

    problem = despot.Problem(scene, 28, paths, starts, noise)
    exact = best(tuple(range(20)), ()) / 20
    assert despot.plan(problem, 2000)[1] == pytest.approx(exact)
    assert despot.plan(problem, 1)[1] <= despot.plan(problem, 10)[1] <= exact + 1e-9


@pytest.mark.slow  # compiles the planner
def test_one_seed_is_one_scene_and_start_whatever_is_played():
    env, beginnings = LightDark(expansions=5), []
    for player in range(2):
        (observation, _), ended = env.reset(seed=3), False
        beginnings.append((env.robot.scene, *env.robot.position))
        while not ended:
            assert observation in env.observation_space
            observation, reward, ended, _, info = env.step(np.random.default_rng(player).normal(size=(8, 6)))
        assert info["statistics"]["success"] == (reward == 100) and env.robot.moves <= 60
    assert beginnings[0] == beginnings[1]
