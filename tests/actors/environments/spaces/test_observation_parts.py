"""No change in an observation is lost: it is refused if it cannot be encoded, and kept whole if it is fine."""

import itertools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from actors.environments.batched import gymnasium_environments
from actors.environments.ids import GIVEN
from actors.environments.spaces.precision import float64_parts
from actors.environments.trial import describe
from actors.inference_server import _read_arrays
from actors.outside.policies import ServedPolicy
from protocol.formats.spaces import Reading
from protocol.interfaces.graphs import seen_ports
from protocol.interfaces.inputs import network_input
from protocol.settings import EnvSettings, Wrapper
from repertory import InputError
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings

NEW = Reading(indexed=True, refuses_varying=True, float64_parts=None)
SHOWS = EnvSettings(id="script:Shows")
NOW = 1_800_000_000
STEPS = np.arange(20)


@pytest.fixture
def shows(monkeypatch):
    """Registers an endless environment whose `part` is `value(episode, step)`, beside a Discrete."""

    def add(space, value):
        class Shows(gymnasium.Env):
            observation_space = spaces.Dict(gear=spaces.Discrete(3), part=space)
            action_space = spaces.Discrete(2)
            episode = -1

            def reset(self, *, seed=None, options=None):
                self.episode += 1
                self.steps = itertools.count()
                return self.step(0)[0], {}

            def step(self, action):
                return {"gear": 2, "part": value(self.episode, next(self.steps))}, 0.0, False, False, {}

        monkeypatch.setitem(GIVEN, SHOWS.name, Shows)

    return add


def play(task, steps):
    environments = gymnasium_environments(SHOWS, task, 1)
    environments.reset(np.random.SeedSequence(0))
    return [environments.step(np.zeros(1, int))["observation"] for _ in range(steps)], environments


def graph(size):
    return spaces.GraphInstance(np.zeros((size, 2), np.float32), None, None)


@pytest.mark.parametrize(
    ("space", "make"),
    [
        (spaces.Text(9), lambda size: "a" * size),
        (spaces.Sequence(spaces.Discrete(2)), lambda size: (1,) * size),
        (spaces.Sequence(spaces.Box(0, 9, (1,)), stack=True), lambda size: np.full((2, 1), size, np.float32)),
        (spaces.Graph(spaces.Box(0, 1, (2,)), None), graph),
    ],
    ids=["Text", "Sequence", "stacked Sequence", "Graph"],
)
def test_a_part_that_no_network_takes_is_refused_whenever_it_first_varies(shows, space, make):
    refusal = "observation/part .* varies.*FilterObservation"
    shows(space, lambda episode, step: make(1 + (step > 30)))
    task = describe(SHOWS, NEW)
    play(task, 30)
    with pytest.raises(InputError, match=refusal):
        play(task, 31)

    shows(space, lambda episode, step: make(1 + (episode > 2)))
    with pytest.raises(InputError, match=refusal):
        describe(SHOWS, NEW)
    filtered = EnvSettings(id=SHOWS.id, wrappers=(Wrapper(name="FilterObservation", kwargs={"filter_keys": ["gear"]}),))
    assert describe(filtered, NEW).frame.shape == (3,)


@pytest.mark.parametrize(
    ("readings", "needed"),
    [
        (NOW + STEPS / 10, True),
        (NOW + STEPS, True),
        (np.full(20, float(NOW)), True),
        (np.append(NOW + STEPS, [0, 4 * NOW]), True),
        (1e-3 + 1e-12 * STEPS, True),
        (1e60 * STEPS, True),
        (np.zeros(20), True),
        (np.sin(STEPS), False),
        (1e5 * np.sin(STEPS), False),
        (np.full(20, 9.81), False),
        (9.81 + 2e-15 * (STEPS % 2), False),
        (STEPS, False),
    ],
)
def test_float64_is_kept_only_for_readings_that_float32_would_blur(readings, needed):
    space = spaces.Box(-np.inf, np.inf, (1,), readings.dtype.type)
    assert float64_parts("any", space, readings[:, None, None]) == (("observation",) if needed else ())


def test_an_integer_that_float64_would_blur_is_refused():
    with pytest.raises(InputError, match="Subtract its offset"):
        float64_parts("any", spaces.Box(0, 2**62, (1,), np.int64), 2**61 + STEPS[:, None, None])


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_a_clock_reaches_the_network_whole_from_actors_replay_agents_and_act(shows, dtype):
    shows(spaces.Box(0, 4e9, (1,), dtype), lambda episode, step: np.array([NOW + step], dtype))
    task = describe(SHOWS, NEW)
    rows, environments = play(task, 2)
    assert task.row_fields()["observation"].dtype == seen_ports(task)["observation"].dtype == rows[1].dtype == "float64"
    assert rows[1].tolist() == [[2, NOW + 1]]
    expected = [[0, 0, 1, NOW + 1]]
    assert network_input(task, {"observation": torch.from_numpy(rows[1])}).tolist() == expected
    assert task.stored_situation({"observation": rows[1]}).observation.tolist() == expected
    assert environments.observations.one({"gear": 2, "part": [NOW + 1]})["observation"].tolist() == expected
    assert _read_arrays(ServedPolicy(None, "", task, 0), {"observation": np.array(expected)})[
        "observation"
    ].tolist() == [expected]
    assert network_input(task, environments.situation).tolist() == [[[0, 0, 1, NOW + 2]]]


def test_a_grid_of_large_readings_is_an_image_of_float64(shows):
    shows(spaces.Box(0, 4e9, (3, 3, 1), np.float64), lambda episode, step: np.full((3, 3, 1), NOW + step))
    task = describe(SHOWS, NEW)
    assert play(task, 1)[1].situation.parts["observation/part"].max() == NOW + 1
    assert task.frame.dtype == "float32"


@pytest.mark.parametrize(("normalized", "dtype"), [(True, "float64"), (False, "float32")])
def test_only_a_run_that_normalises_gets_float64(shows, normalized, dtype):
    shows(spaces.Box(0, 4e9, (1,), np.float64), lambda episode, step: [NOW + step])
    settings = read_settings("ppo", {"env.id": SHOWS.id, "algorithm.normalize_observations": normalized})
    assert build_experiment(settings).tasks[0].frame.dtype == dtype
