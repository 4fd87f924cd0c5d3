"""`Replay.stream`, which asks for several small batches in one message where the table allows it."""

import numpy as np
import pytest
from harness import numbered

from repertory import Window


def taken(replay, number, count, **options):
    """The first batches of a stream, and the number of items that each of its requests asked for."""
    asked, send = [], replay._channel.send

    def noting(request, *others):
        if request.instruction == "SAMPLE":
            asked.append(request.count)
        return send(request, *others)

    replay._channel.send = noting
    stream = replay.stream("t", count, timeout=10, **options)
    batches = []
    for index in range(number):
        batches.append(next(stream))
        assert sum(asked) <= (index + options.get("prefetch", 8)) * count
    return batches, asked


@pytest.mark.parametrize("prefetch", [1, 2, 5, 8, 16])
def test_batches_that_share_a_message_are_whole_and_their_own(serve, prefetch):
    with serve(order="priority").connect() as replay:
        replay.add("t", numbered(0, 4), priority=[1, 2, 3, 4])
        batches, asked = taken(replay, 100, 50, prefetch=prefetch, windows={"n": Window((0, 1))})
    assert asked[-1] == 50 * max(1, prefetch // 2)
    numbers = np.array([batch.data["n"][:, 0] for batch in batches])
    assert numbers.shape == (100, 50)
    assert len(np.unique(numbers, axis=0)) == 100
    assert np.bincount(numbers.ravel()) / numbers.size == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.04)
    for batch, own in zip(batches, numbers, strict=True):
        assert batch.data["n"][:, 1].tolist() == np.minimum(own + 1, 3).tolist()
        assert batch.mask["n"][:, 1].tolist() == (own < 3).tolist()
        assert batch.probability == pytest.approx((own + 1) / 10)
        assert len(set(batch.ids - own)) == 1
        assert batch.table_size == 4
        batch.data["n"][:] = -1  # no later batch may see this


@pytest.mark.parametrize("spec", [{"order": "queue"}, {"order": "sweep"}, {"samples_per_insert": 1}])
def test_a_table_with_an_order_or_a_ratio_is_asked_for_one_batch_at_a_time(serve, spec):
    with serve(**spec).connect() as replay:
        replay.add("t", numbered(0, 100))
        assert set(taken(replay, 20, 2)[1]) == {2}


def test_large_batches_have_a_message_each(serve):
    with serve().connect() as replay:
        replay.add("t", {"image": np.zeros((4, 800, 800), np.uint8)})
        assert set(taken(replay, 20, 4)[1]) == {4}
