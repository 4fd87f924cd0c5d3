"""From environments, through the chunker and the server, to what a job reads."""

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.chunker import Chunker
from actors.environments.vector import Environments
from protocol.interfaces.task import Cut
from protocol.settings import EnvSettings
from protocol.tables import Window

SEED = np.random.SeedSequence(0)


def plain_rows(seed, ending, count):
    """The rows that a plain Gymnasium loop gives: (observation, action, reward, discount, last)."""
    env, rows = gymnasium.make("games:Counting-v0", ending=ending, disable_env_checker=True), []
    observation, _ = env.reset(seed=seed)
    while len(rows) < count:
        seen = observation.tolist()
        observation, reward, terminated, truncated, _ = env.step(2)
        rows.append((seen, 2, reward, 1 - terminated, False))
        if terminated or truncated:
            rows.append((observation.tolist(), 0, 0, 0, True))
            observation, _ = env.reset()
    return rows[:count]


@pytest.mark.parametrize("ending", [(True, False), (False, True), (True, True)])
def test_rows_of_episodes_of_3_and_5_steps_equal_a_plain_loops(ending):
    environments = Environments(EnvSettings(id="games:Counting-v0", kwargs={"ending": ending}), 4)
    environments.reset(SEED)
    steps, episodes = [], []
    for _ in range(24):
        steps.append(environments.step(np.full(4, 2)))
        episodes += environments.episodes()
    for env, seed in enumerate((SEED.generate_state(4) >> 1).tolist()):
        rows = [tuple(column[env].tolist() for column in step.values()) for step in steps]
        assert rows == plain_rows(seed, ending, 24)
    assert {(episode.score, episode.length) for episode in episodes} == {(6, 3), (15, 5)}


def test_a_native_vector_environment_ends_episodes_the_same_way():
    environments = Environments(EnvSettings(id="CartPole-v1"), 3)
    assert type(environments.vector).__name__ == "CartPoleVectorEnv"
    environments.reset(SEED)
    steps = [environments.step(np.ones(3, int)) for _ in range(40)]
    rows = {name: np.array([step[name] for step in steps]) for name in steps[0]}
    fallen = np.abs(rows["observation"][..., 2]) > np.radians(12)
    assert fallen.sum() >= 6
    np.testing.assert_array_equal(rows["last"], fallen)
    np.testing.assert_array_equal(rows["reward"], ~fallen)
    np.testing.assert_array_equal(rows["discount"][:-1] == 0, fallen[1:] | fallen[:-1])


@given(st.integers(1, 6), st.integers(0, 4), st.integers(0, 4), st.integers(0, 40), st.integers(0, 99))
def test_each_step_is_an_item_once_with_all_its_context(length, before, after, steps, seed):
    last = np.random.default_rng(seed).random((3, steps)) < 0.25
    last[:, 1:] &= ~last[:, :-1]
    last[:, :1] = False
    chunker, sent = Chunker(Cut(length, before, after)), []
    for step in range(steps):
        chunker.append({"env": np.arange(3), "step": np.full(3, step), "last": last[:, step]})
        if chunker.full:
            sent.append(chunker.take())
    items = []
    for chunks in filter(None, [*sent, chunker.drain()]):
        for rows in np.split(np.arange(len(chunks.item)), np.cumsum(chunks.lengths)[:-1]):
            (env,), numbers = set(chunks.rows["env"][rows]), chunks.rows["step"][rows]
            assert not last[env, numbers[:-1]].any()
            assert 1 <= chunks.item[rows].sum() <= length + after
            for step in numbers[chunks.item[rows]]:
                items.append((env, step))
                start = max([0, *(np.flatnonzero(last[env, :step]) + 1)])
                end = min([step + after, *(step + np.flatnonzero(last[env, step:]))])
                assert set(range(max(start, step - before), end + 1)) <= set(numbers)
    complete = [
        (env, step) for env, step in np.argwhere(~last).tolist() if step + after < steps or last[env, step:].any()
    ]
    assert sorted(items) == complete


@pytest.mark.parametrize("kwargs", [{"shape": [48, 48]}, {"shape": [3, 8, 8], "dtype": "bool"}], ids=["lz4", "bits"])
def test_stacks_from_replay_equal_those_that_the_actor_saw(stage, kwargs):
    """At episode starts, at truncations, across cuts and after the ring has wrapped."""
    changes = {"env.id": "games:Noise-v0", "env.kwargs": kwargs, "env.history": 4, "replay.capacity": 150}
    staged = stage(changes)
    environments, chunker = Environments(staged.algorithm.run.env, 4), Chunker(staged.algorithm.cut)
    environments.reset(SEED)
    stacks, lasts = [], []
    for _ in range(150):
        stacks.append(environments.situation.observation.copy())
        chunker.append(row := environments.step(np.zeros(4, int)))
        lasts.append(row["last"])
        if chunker.full:
            chunks = chunker.take()
            chunks.per_chunk["weights_version"] = np.zeros(len(chunks.lengths), np.int64)
            staged.client.add("steps", chunks)
    assert staged.status().tables["steps"].inserted > 3 * 150

    places = {stack[-1].tobytes(): (step, env) for step, row in enumerate(stacks) for env, stack in enumerate(row)}
    for now, later in staged.sample(600, {"observation": Window((0, 3), 4)}).data["observation"]:
        step, env = places[now[-1].tobytes()]
        ahead = next(ahead for ahead in (1, 2, 3) if ahead == 3 or lasts[step + ahead][env])
        np.testing.assert_array_equal(now, stacks[step][env])
        np.testing.assert_array_equal(later, stacks[step + ahead][env])
