"""Rows of environments that step at their own pace are all stored, once, and in order."""

import numpy as np

from actors.paced_chunker import PacedChunker, PacedUnrolls
from protocol.interfaces.task import Cut


def row(step, last=False):
    columns = {"observation": step, "reward": 1.0, "discount": 1.0, "last": last, "version": 0}
    return {name: np.array([value]) for name, value in columns.items()}


def test_a_fast_environment_sends_its_chunks_while_a_slow_one_has_none():
    chunker = PacedChunker(Cut(2, after=1), 2)
    chunker.append(1, row(100))
    for step in range(3):
        assert not chunker.full
        chunker.append(0, row(step))
    assert chunker.take().rows["observation"].tolist() == [0, 1, 2]
    chunker.append(1, row(101))
    rest = chunker.drain()
    assert rest.rows["observation"][rest.item].tolist() == [100]


def test_a_short_unroll_bootstraps_from_the_row_that_begins_the_next():
    cut = Cut(3, before=1, after=1, unroll=True)
    chunker = PacedUnrolls(cut, 3)

    def unrolls(fast, slow):
        chunker.version = 7
        for index, steps in ((1, slow), (0, fast)):
            for step in steps:
                chunker.append(index, row(step))
        assert chunker.full
        taken = chunker.take()
        assert (taken.rows["version"] == 7).all()
        return cut.steps_in(taken), *(taken.rows[name].reshape(3, 5).tolist() for name in ("observation", "last"))

    steps, observation, last = unrolls([1, 2, 3, 4], [11, 12, 13])
    assert steps == 3 + 2
    assert observation[:2] == [[0, 1, 2, 3, 4], [0, 11, 12, 13, 13]]
    assert last[1:] == [[True, False, False, True, True], [True] * 5]
    assert unrolls([5, 6, 7], [])[0] == 3
    steps, observation, last = unrolls([8, 9, 10], [14])
    assert steps == 3 + 1
    assert (observation[1], last[1]) == ([12, 13, 14, 14, 14], [False, False, True, True, True])
