"""Whatever a server has acknowledged can be opened again, and a slow disk does not stall it."""

import os
import shutil
import threading

import numpy as np
import pytest
from harness import Served, numbered

from protocol.messages import PutWeights, WeightsInfo
from protocol.tables import TableSpec
from protocol.transport.channel import Channel
from repertory import InputError, Window


def wide(first, stop):
    return numbered(first, stop) | {"padding": np.ones((stop - first, 2000), np.float32)}


@pytest.mark.parametrize("fields", [1022, 1024])
def test_the_widest_chunk_opens_again(serve, fields):
    served = serve()
    with served.connect() as replay:
        replay.add("t", {f"f{place}": np.full(3, place) for place in range(fields)})
        replay.flush()
        served.restart()
        assert replay.sample("t", 1, fields=["f1021"]).data["f1021"].tolist() == [1021]


def test_a_batch_that_no_client_could_decode_is_refused_and_takes_nothing(serve):
    with serve(order="queue").connect() as replay:
        replay.add("t", {f"f{place}": np.zeros(3) for place in range(600)} | {"deep": np.zeros((3, *[1] * 11))})
        with pytest.raises(InputError, match="1,203 arrays"):
            replay.sample("t", 3, windows={f"f{place}": Window(offsets=[0]) for place in range(600)})
        with pytest.raises(InputError, match="12 axes"):
            replay.sample("t", 3, windows={"deep": Window(history=2)})
        assert len(replay.sample("t", 3, timeout=0).ids) == 3


@pytest.mark.parametrize("spec", [TableSpec(50), TableSpec(1000, max_bytes=2000)], ids=["capacity", "max_bytes"])
def test_a_limit_below_a_stored_chunk_is_refused_and_erases_nothing(serve, tmp_path, spec):
    served = serve()
    with served.connect() as replay:
        replay.add("t", numbered(0, 100))
    served.stop()
    with pytest.raises(InputError, match=r"cannot keep what it has stored: a chunk of .* Raise that limit"):
        Served(tmp_path, {"t": spec})
    served.start()
    with served.connect() as replay:
        assert replay.status()["tables"]["t"]["size"] == 100


def test_the_server_works_on_while_the_disk_does_not_sync(serve, monkeypatch):
    served = serve(10, order="queue")
    control, released, fsync = Channel(served.link("control"), 10), threading.Event(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: released.wait() and fsync(descriptor))
    try:
        with served.connect(timeout=10) as replay:
            for start in range(0, 300, 10):  # each fills a segment
                replay.add("t", wide(start, start + 10))
                assert replay.sample("t", 10, timeout=0).data["n"][0] == start
        assert control.call(PutWeights(), {"weights": np.zeros(1, np.uint8)}).body(WeightsInfo).version == 1
    finally:
        released.set()
    served.restart()
    assert len(list(served.folder.glob("replay/tables/t/*.segment"))) == 1


@pytest.mark.parametrize("kept", [0, 1000], ids=["empty", "torn"])
def test_a_power_cut_that_takes_an_unsynced_segment_keeps_those_before_it(serve, tmp_path_factory, caplog, kept):
    served = serve(40)
    served.server._tables["t"].maintain = lambda: None  # no snapshot, however slow this machine is
    with served.connect() as replay:
        for start in range(0, 30, 10):
            replay.add("t", wide(start, start + 10))
    copy = shutil.copytree(served.folder, tmp_path_factory.mktemp("cut") / "copy")
    os.truncate(sorted(copy.glob("replay/tables/t/*.segment"))[1], kept)
    after = Served(copy, served.specs)
    with after.connect() as replay:
        replay.add("t", wide(100, 110))
        replay.flush()
        after.restart()
        assert set(replay.sample("t", 500, fields=["n"]).data["n"]) == {*range(10), *range(100, 110)}
    after.stop()
    assert "set aside as .orphan" in caplog.text
