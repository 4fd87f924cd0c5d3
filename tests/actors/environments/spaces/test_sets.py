"""Which parts a launch takes for sets and texts, how it encodes them, and what it refuses."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from varying import FORMS, ROW

from actors.environments.registry import GIVEN
from actors.environments.spaces.sets import word_numbers
from actors.environments.trial import adapters, describe
from protocol.formats.spaces import Reading
from protocol.interfaces.task import Pointer
from protocol.settings import EnvSettings
from repertory import InputError

NEW = Reading(heads=True, refuses_varying=True, float64_parts=None, sets=None, finds_tables=True, privileged=True)
TABLE = spaces.Box(-np.inf, np.inf, (5, 3), np.float32)
ITEMS = spaces.Sequence(ROW, stack=True)


@pytest.fixture
def tried(monkeypatch):
    """Describes an environment whose `part` is `draw(random)`. Gives its task and its observations' encoder."""

    def describe_with(space, draw, actions=2, mask=None, **settings):
        class Draws(gymnasium.Env):
            observation_space = spaces.Dict(part=space)
            action_space = spaces.Discrete(actions) if isinstance(actions, int) else actions

            def reset(self, *, seed=None, options=None):
                super().reset(seed=seed)
                return self.step(0)[::4]

            def step(self, action):
                part = draw(self.np_random)
                return {"part": part}, 0.0, False, False, {"action_mask": mask(part)} if mask else {}

        env = EnvSettings(id="script:Draws", **settings)
        monkeypatch.setitem(GIVEN, env.name, Draws)
        task = describe(env, NEW)
        return task, adapters(env, task.spaces)[0]

    return describe_with


def role(task):
    return next((one.role for one in task.spaces.reading.sets), "flat")


def items(random):
    return np.float32(random.normal(size=(random.integers(1, 5), 2)))


def scattered(random):
    return np.float32(np.c_[np.ones(5), random.normal(size=(5, 2))] * (random.random((5, 1)) < 0.5))


def packed(random):
    return np.float32(np.c_[np.ones(5), random.normal(size=(5, 2))] * (np.arange(5) <= random.integers(5))[:, None])


@pytest.mark.parametrize("wait", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_mask_that_follows_the_rows_makes_a_pointer(form, wait):
    task = describe(EnvSettings(id="varying:Pick", kwargs={"form": form, "wait": wait}), NEW)
    assert task.pointer == Pointer("observation/jobs", before=wait)
    assert task.blank and task.parts["observation/jobs"].frame.shape[0] == 6


@pytest.mark.parametrize(
    ("space", "draw", "actions", "expected"),
    [
        (ITEMS, items, 2, "pooled"),
        (ITEMS, items, 4, "ordered"),
        (ITEMS, items, spaces.Box(0, 1, (4,)), "ordered"),
        (spaces.Sequence(spaces.Discrete(9)), lambda random: tuple(random.integers(9, size=4)), 2, "ordered"),
        (TABLE, scattered, 2, "pooled"),
        (TABLE, scattered, 5, "ordered"),
        (TABLE, packed, 2, "ordered"),
        (TABLE, lambda random: np.float32(random.normal(size=(5, 3))), 5, "flat"),
        (TABLE, lambda random: np.float32(packed(random) > 0), 2, "flat"),
    ],
    ids=["items", "maybe named", "a value each", "symbols", "gaps", "maybe a slot", "no gaps", "a matrix", "a grid"],
)
def test_rows_keep_their_places_wherever_those_may_matter(tried, space, draw, actions, expected):
    assert role(tried(space, draw, actions)[0]) == expected


def test_one_of_several_heads_can_point_and_a_last_choice_can_wait(tried):
    task, _ = tried(
        ITEMS, items, spaces.MultiDiscrete([3, 5]), lambda rows: np.r_[1, 1, 1, np.arange(4) < len(rows), 1]
    )
    assert task.pointer == Pointer("observation/part", before=3, after=1)
    assert role(tried(ITEMS, items, 4, lambda rows: np.arange(4) != len(rows) - 1)[0]) == "ordered"


@pytest.mark.parametrize(("count", "expected"), [(4, "ordered"), (9, "picked")])
def test_rows_that_are_always_there_make_a_pointer_only_if_they_are_too_many_for_chance(tried, count, expected):
    task, _ = tried(
        ITEMS, lambda random: np.float32(random.normal(size=(count, 2))), count, lambda rows: rows[:, 0] > -1
    )
    assert role(task) == expected


def test_a_text_has_room_for_what_its_space_declares(tried):
    for space, limit in ((spaces.Text(50), 50), (spaces.Text(200, charset="ab "), 50), (spaces.Text(10**6), 128)):
        assert tried(space, lambda random: "ab")[0].parts["observation/part"].frame.shape == (limit,)


def test_the_user_may_name_a_role_that_the_space_allows(tried):
    assert tried(ITEMS, items, 4, sets={"part": "picked"})[0].pointer == Pointer("observation/part")
    assert role(tried(TABLE, scattered, sets={"part": "flat"})[0]) == "flat"
    for settings, refusal in (
        ({"sets": {"part": "picked"}}, "a choice for each row"),
        ({"sets": {"part": "words"}}, "takes a text"),
        ({"sets": {"prat": "pooled"}}, "'prat'.*part"),
        ({"privileged": ("prat",)}, "'prat'.*part"),
        ({"privileged": ("part",)}, "no part that a policy can take"),
    ):
        with pytest.raises(InputError, match=refusal):
            tried(ITEMS, items, **settings)


def test_rows_are_marked_and_padded_and_more_than_the_limit_are_refused_by_name(tried):
    _, encoder = tried(ITEMS, items, max_rows=4)
    frame = encoder.one({"part": np.float32([[0, 0], [3, 4]])})["observation/part"]
    assert frame.tolist() == [[[1, 0, 0], [1, 3, 4], [0, 0, 0], [0, 0, 0]]]
    assert not encoder.one({"part": ()})["observation/part"].any()
    for value, refusal in (
        (np.ones((5, 2)), "observation/part has 5 rows, past the limit of 4.*env.max_rows"),
        (np.ones((2, 3)), r"observation/part does not fit.*\(3,\)"),
        ([[1, np.nan]], "observation/part holds nan"),
    ):
        with pytest.raises(InputError, match=refusal):
            encoder.one({"part": value})


def test_a_graph_has_its_edges_with_their_nodes_and_refuses_one_that_leads_nowhere(tried):
    def graph(links):
        return spaces.GraphInstance(np.ones((2, 2), np.float32), np.ones(len(links), np.int64), np.array(links))

    _, encoder = tried(spaces.Graph(ROW, spaces.Discrete(2)), lambda random: graph([[0, 1]]))
    assert encoder.one({"part": graph([[1, 0]])})["observation/part/edges"][0, :2].tolist() == [
        [1, 1, 0, 0, 1],
        [0] * 5,
    ]
    with pytest.raises(InputError, match="numbers of its 2 nodes"):
        encoder.one({"part": graph([[0, 2]])})


def test_a_clock_in_a_row_is_kept_in_float64(tried):
    task, _ = tried(
        spaces.Sequence(spaces.Box(0, np.inf, (1,), np.float64)), lambda random: ([1.8e9 + random.random()],)
    )
    assert task.parts["observation/part"].frame.dtype == "float64"


def test_words_are_runs_of_letters_and_a_code_is_read_by_characters(tried):
    assert word_numbers("go  to room 12, 去厨房") == tuple(
        word_numbers(word)[0] for word in ("go", "to", "room", "1", "2", ",", "去", "厨", "房")
    )
    _, encoder = tried(spaces.Text(4), lambda random: "ab")
    assert encoder.one({"part": "ab"})["observation/part"].tolist() == [[*word_numbers("a b"), 0, 0]]
    with pytest.raises(InputError, match="has 5 words, past the limit of 4"):
        encoder.one({"part": "abcde"})


def test_a_space_of_ones_own_is_a_text_once_its_texts_vary(tried):
    own = spaces.Dict(gear=spaces.Discrete(2), mission=gymnasium.Space())
    assert role(tried(own, lambda random: {"gear": 0, "mission": random.choice(["up", "down"])})[0]) == "words"
    task, encoder = tried(own, lambda random: {"gear": 0, "mission": "up"})
    assert not task.parts
    with pytest.raises(InputError, match='"part/mission" = "words"'):
        encoder.many({"part": {"gear": np.zeros(2, int), "mission": ("up", "down")}})
    assert role(tried(own, lambda random: {"gear": 0, "mission": "up"}, sets={"part/mission": "words"})[0]) == "words"
