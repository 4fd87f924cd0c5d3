"""The ring buffers, against a slow and literal model of them."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from protocol.tables import Chunks, Window
from protocol.transport.packing import split_lz4, unpack
from replay_server.storage import Position, Storage
from replay_server.validation import validate_chunks

chunk = st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=7).filter(
    lambda rows: any(item for item, _ in rows)
)


def columns(numbers):
    """One field in each stored form, all made from the row's number."""
    numbers = np.array(numbers)
    return {
        "n": numbers,
        "bits": (numbers[..., None] >> np.arange(70) % 9) % 2 == 1,
        "frame": (numbers[..., None] * (np.arange(2048) % 50) % 251).astype(np.uint8),
    }


def plain_read(rows, last, position, offset, history):
    """One offset's history, oldest first, read step by step from one chunk's list of rows."""
    position = min(max(position + offset, 0), len(rows) - 1)
    stack = [rows[position]]
    for _ in range(history - 1):
        if position > 0 and not last[position - 1]:
            position -= 1
        stack.insert(0, rows[position])
    return stack


@given(
    st.lists(st.lists(chunk, min_size=1, max_size=3), min_size=1, max_size=12),
    st.lists(st.integers(-8, 8), min_size=1, max_size=3),
    st.integers(1, 4),
    st.integers(7, 20),
)
def test_reads_equal_a_plain_list_of_chunks_as_the_rings_grow_and_wrap(messages, offsets, history, capacity):
    storage, kept, counted = Storage({}, Position()), [], 0
    for message in messages:
        item, last = np.array([row for rows in message for row in rows]).T
        numbers = counted + np.arange(len(item))
        for rows in message:
            kept.append((list(range(counted, counted + len(rows))), *zip(*rows, strict=True)))
            counted += len(rows)
        chunks = Chunks(columns(numbers) | {"last": last}, np.array([len(rows) for rows in message]), item)
        chunks.per_chunk["start"] = np.array([rows[0] for rows, _, _ in kept[-len(message) :]])
        storage.append(validate_chunks(chunks.arrays(), storage.fields, 1.0), fill=1.0)
        storage.shrink(capacity, 0)
        while sum(sum(items) for _, items, _ in kept) > capacity:
            kept.pop(0)

    places = [(rows, last, place) for rows, items, last in kept for place in np.flatnonzero(items)]
    windows = dict.fromkeys(("n", "bits", "frame"), Window(tuple(offsets), history)) | {"start": Window()}
    read = storage.read(np.arange(storage.items.first, storage.items.stop), windows)
    expected = [[plain_read(*place, offset, history) for offset in offsets] for place in places]
    for name, values in columns(expected).items():
        np.testing.assert_array_equal(unpack(read[f"data/{name}"]), values, strict=True)
    assert read["mask/n"].tolist() == [[0 <= at + offset < len(rows) for offset in offsets] for rows, _, at in places]
    assert read["data/start"].tolist() == [rows[0] for rows, _, _ in places]
    assert len(split_lz4(read["data/frame"])[0]) == len(np.unique(expected)), "each distinct frame goes once"
