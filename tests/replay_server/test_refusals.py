"""Validation: a bad request is refused whole, with an error that names the cause."""

import os
import pickle

import lz4.block
import msgspec
import numpy as np
import pytest
from harness import exchange, numbered
from hypothesis import given, settings
from hypothesis import strategies as st

from protocol.messages import AddExperience, Failure, Sample, UpdateExperience
from protocol.tables import Field
from protocol.transport import wire
from protocol.transport.channel import Channel
from protocol.transport.packing import Packed, join_lz4
from repertory import InputError, Window

FIELDS = {"x": Field("float32", (2,)), "frame": Field("uint8", (2048,))}
GOOD = {"x": np.zeros((3, 2), np.float32), "frame": np.zeros((3, 2048), np.uint8)}


@pytest.fixture
def served(serve):
    """A server with three items. After the test its table must be unchanged, on disk too, and still be served."""
    served = serve(10, order="priority", fields=FIELDS)
    with served.connect() as replay:
        replay.add("t", GOOD)
        replay.flush()
        yield served
        for _ in range(2):
            batch = replay.sample("t", 30, timeout=0)
            assert batch.table_size == 3
            assert not batch.data["x"].any()
            np.testing.assert_allclose(batch.probability, 1 / 3)
            served.restart()


@pytest.mark.parametrize(
    ("table", "data", "priority", "cause"),
    [
        ("tt", GOOD, None, "unknown table 'tt'. Did you mean 't'"),
        ("t", GOOD | {"frames": GOOD["frame"]}, None, "unknown field 'frames'"),
        ("t", {"x": GOOD["x"]}, None, "'frame' is missing"),
        ("t", GOOD | {"x": np.ones((3, 5), np.float32)}, None, r"'x' has shape \(3, 5\)"),
        ("t", GOOD | {"frame": GOOD["frame"][:2]}, None, r"'frame' has shape \(2, 2048\)"),
        ("t", GOOD | {"x": np.ones((3, 2))}, None, "'x' has dtype float64"),
        ("t", GOOD | {"x": np.array([{}, {}, {}])}, None, "x' has dtype object"),
        ("t", {name: column[:0] for name, column in GOOD.items()}, None, "at least one row"),
        ("t", {name: column.repeat(4, 0) for name, column in GOOD.items()}, None, "above the capacity"),
        *(("t", GOOD, [1, bad, 1], "'priority' must be") for bad in (np.nan, np.inf, -1, 1e39)),
        ("t", GOOD, [1, 1], "'priority' has shape"),
    ],
)
def test_a_bad_chunk_is_refused_whole_and_by_name(served, table, data, priority, cause):
    with pytest.raises(InputError, match=cause), served.connect() as replay:
        replay.add(table, data, priority)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"priority": [5, np.nan], "data": {"x": np.ones((2, 2), np.float32)}}, "'priority' must be"),
        ({"priority": 5, "data": {"x": np.ones((2, 3), np.float32)}}, "'x' has shape"),
        ({"priority": 5, "data": {"y": np.ones(2)}}, "unknown field 'y'"),
        ({"data": {"frame": GOOD["frame"][:2]}}, "cannot be rewritten"),
    ],
)
def test_a_bad_update_is_refused_whole(served, change, cause):
    with served.connect() as replay, pytest.raises(InputError, match=cause):
        replay.update("t", replay.sample("t", 2).ids, **change)


@pytest.mark.parametrize(
    ("count", "options", "cause"),
    [
        (0, {}, "count"),
        (2**20, {}, "size limit"),
        (1, {"fields": ["y"]}, "unknown field 'y'"),
        (1, {"windows": {"x": Window(history=0)}}, "history"),
        (1, {"timeout": -1}, "timeout"),
    ],
)
def test_a_bad_read_is_refused(served, count, options, cause):
    with served.connect() as replay, pytest.raises(InputError, match=cause):
        replay.sample("t", count, **options)


def header(**changes):
    arrays = [
        {"name": "row/x", "dtype": "float32", "shape": [1, 2]},
        {"name": "row/frame", "dtype": "uint8", "shape": [1, 2048]} | changes.pop("frame", {}),
    ]
    fields = {
        "version": 1,
        "id": 7,
        "instruction": "ADD_EXPERIENCE",
        "body": {"table": "t"},
        "arrays": arrays,
    }
    return msgspec.msgpack.encode(fields | changes)


class Trap:
    def __reduce__(self):
        return exec, ("import os; os.environ['UNPICKLED'] = 'yes'",)


CORRUPT_LZ4 = join_lz4(np.array([4]), np.array([0]), np.full(4, 255, np.uint8)).tobytes()


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ([header(version=2), bytes(8), bytes(2048)], "version 2"),
        ([header(instruction="ADD_EXPERIENC"), bytes(8), bytes(2048)], "Did you mean 'ADD_EXPERIENCE'"),
        ([header(body={"table": "t", "stpes": 1}), bytes(8), bytes(2048)], "stpes"),
        ([header(), bytes(8)], "truncated"),
        ([header(), bytes(8), bytes(2047)], "'row/frame' is truncated"),
        ([header()[:-5]], "truncated"),
        ([b""], "not a msgpack header"),
        ([pickle.dumps(Trap())], "pickle"),
        ([b"\x82\xa7version\x01\xa4body" + b"\x91" * 100_000], "not a msgpack header"),
        ([header(frame={"dtype": "O"}), bytes(8), bytes(2048)], "dtype 'O'"),
        ([header(frame={"encoding": "lz4"}), bytes(8), CORRUPT_LZ4], "'frame': an lz4 block is corrupt"),
        ([header(frame={"encoding": "lz4", "shape": [1, 2**30]}), bytes(8), CORRUPT_LZ4], "size limit"),
    ],
)
def test_a_bad_message_gets_an_error_that_names_the_cause(served, frames, cause):
    assert cause in exchange(served.link(), frames).body(Failure).message
    assert "UNPICKLED" not in os.environ


def test_the_size_limit_is_checked_by_client_and_server(served, monkeypatch):
    monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", 70_000)
    assert "size limit of 70,000" in exchange(served.link(), [header(), bytes(8), bytes(70_000)]).body(Failure).message
    with served.connect() as replay, pytest.raises(InputError, match="size limit"):
        replay.add("t", {"x": np.zeros((10_000, 2), np.float32)})


def test_any_header_gets_an_answer(serve):
    served = serve()
    link = served.link("control")
    value = st.sampled_from([None, -1, 0, 1, 2**62, 2**64 - 1, 0.5, float("nan"), "t", True, [], ["n"], {}, {"n": {}}])
    keys = ["table", "steps", "count", "fields", "windows", "passive", "share", "episodes", "info", "report"]
    array = st.fixed_dictionaries(
        {
            "name": st.sampled_from(["row/n", "chunk/n", "row/", "lengths", "item", "priority", "ids", "weights"]),
            "dtype": st.sampled_from(["int64", "uint64", "float64", "bool", "uint8"]),
            "shape": st.sampled_from([[], [0], [1], [8], [1, 1], [1, 8], [2**31, 0]]),
            "encoding": st.sampled_from(["raw", "raw", "raw", "bits", "lz4"]),
        }
    )
    instructions = [
        "ADD_EXPERIENCE",
        "UPDATE_EXPERIENCE",
        "ADD_TRAJECTORY_RESULT",
        "PUT_WEIGHTS",
        "STATUS",
        "SAMPLE",
    ]

    @settings(max_examples=600)
    @given(
        st.sampled_from(instructions),
        st.dictionaries(st.sampled_from(keys), value, max_size=1),
        st.lists(array, max_size=2),
    )
    def check(instruction, body, arrays):
        base = {"table": "t"} if "EXPERIENCE" in instruction else {}
        base = {"table": "t", "count": 1, "timeout": 0} if instruction == "SAMPLE" else base
        sizes = [int(np.prod(one["shape"])) * np.dtype(one["dtype"]).itemsize for one in arrays]
        frames = [
            header(instruction=instruction, body=base | body, arrays=arrays),
            *(b"\1" * size for size in sizes),
        ]
        assert exchange(link, frames).header.id == 7

    check()
    served.restart()


def test_the_first_chunk_fixes_the_fields_for_good(serve):
    served = serve()
    with served.connect() as replay:
        replay.add("t", numbered(0, 2))
    served.restart()
    with pytest.raises(InputError, match="'n' has dtype float64"), served.connect() as replay:
        replay.add("t", {"n": np.zeros(2)})


@pytest.mark.parametrize("encoding", ["raw", "lz4"])
def test_a_runs_server_refuses_nan_in_every_encoding(serve, encoding):
    def rewards(*values):
        array = np.array([values], np.float32)
        if encoding == "raw":
            return {"row/reward": array}
        block = np.frombuffer(lz4.block.compress(array.tobytes(), store_size=False), np.uint8)
        data = join_lz4(np.array([len(block)]), np.array([0]), block)
        return {"row/reward": Packed("lz4", array.dtype, array.shape, 1, data)}

    served = serve()
    served.server.finite_only = True
    channel = Channel(served.link())
    channel.call(AddExperience("t"), rewards(1, 2))
    ids = channel.call(Sample("t", 1)).arrays["ids"]
    with pytest.raises(InputError, match="'reward' holds nan"):
        channel.call(AddExperience("t"), rewards(1, np.nan))
    with pytest.raises(InputError, match="'reward' holds inf"):
        channel.call(UpdateExperience("t"), {"ids": ids} | rewards(np.inf, 2))
    assert channel.call(Sample("t", 20)).arrays["data/reward"].tolist() == [[1, 2]] * 20
