"""What a table keeps through restarts, kills, torn writes and damaged files."""

import random
import resource
import shutil
import signal
import subprocess
import threading

import numpy as np
import pytest
from harness import Served, exchange, numbered, wait_for

import repertory
from protocol.messages import AddExperience
from protocol.tables import Field, TableSpec
from protocol.transport import wire
from repertory import InputError


def segments(folder):
    return sorted(folder.glob("replay/tables/t/*.segment"))


def wide(first, stop):
    return numbered(first, stop) | {"padding": np.ones((stop - first, 250), np.float32)}


def fill(served, items):
    with served.connect() as replay:
        for start in range(0, items, 10):
            replay.add("t", wide(start, start + 10))
    served.stop()


@pytest.mark.slow
def test_every_chunk_is_stored_exactly_once_through_repeated_kills(spawn, tmp_path):
    tables = tmp_path / "tables.toml"
    tables.write_text('[tables.t]\ncapacity = 4e6\norder = "queue"\n')

    def start():
        server = spawn("serve", tables, "--dir", tmp_path, stdout=subprocess.PIPE)
        wait_for(lambda: server.stdout.readline().startswith(b"Serving"))
        return server

    def kill_and_restart(server):
        for pause in random.Random(0).choices([0.15, 0.25, 0.4], k=3):
            threading.Event().wait(pause)
            server.kill()
            server.wait()
            server = start()

    killer, sent = threading.Thread(target=kill_and_restart, args=[start()]), 0
    with repertory.connect(tmp_path / "connection.json") as replay:
        killer.start()
        while killer.is_alive():
            replay.add("t", numbered(sent, sent + 3))
            sent += 3
        replay.flush()
        assert replay.status()["epoch"] == 4
        assert replay.status()["tables"]["t"]["inserted"] == sent
        assert replay.sample("t", sent).data["n"].tolist() == list(range(sent))


def test_a_retry_is_stored_once_even_after_its_segment_is_gone(serve):
    served = serve(100)
    first, second = (
        wire.encode(wire.Header(1, number, "ADD_EXPERIENCE", "me"), AddExperience("t"), {
            f"row/{name}": column for name, column in wide(0, 10).items()
        })
        for number in (1, 2)
    )  # fmt: skip
    exchange(served.link(), second)
    fill(served, 500)
    served.start()
    for frames in (second, first, first):  # the first was lost, and comes after the second
        exchange(served.link(), frames)
    with served.connect() as replay:
        assert replay.status()["tables"]["t"]["inserted"] == 520


def test_priorities_rewritten_columns_frames_and_counters_survive_a_restart(serve):
    served = serve(4, order="priority")
    frames = np.random.default_rng(0).integers(0, 4, (6, 64, 64), np.uint8)
    with served.connect() as replay:
        for start in (0, 2, 4):
            replay.add("t", numbered(start, start + 2) | {"frame": frames[start : start + 2], "v": np.zeros(2)})
        batch = replay.sample("t", 100)
        replay.update("t", batch.ids, priority=batch.data["n"], data={"v": batch.data["n"] / 2})
        for _ in range(2):
            served.restart()
        batch, status = replay.sample("t", 100), replay.status()
    np.testing.assert_allclose(batch.probability, batch.data["n"] / 14)
    np.testing.assert_array_equal(batch.data["v"], batch.data["n"] / 2)
    np.testing.assert_array_equal(batch.data["frame"], frames[batch.data["n"]])
    assert (status["env_steps"], status["tables"]["t"]["sampled"]) == (6, 200)


@pytest.mark.parametrize("tear", [lambda data: data[:-7], lambda data: data[:-500] + bytes(500)], ids=["cut", "zeros"])
def test_a_torn_tail_is_dropped_and_reported(serve, tmp_path, caplog, tear):
    served = serve()
    fill(served, 30)
    (segment,) = segments(tmp_path)
    segment.write_bytes(tear(segment.read_bytes()))
    served.start()
    assert f"{segment}: dropped a torn tail" in caplog.text
    with served.connect() as replay:
        replay.add("t", wide(100, 110))
        replay.flush()
        served.restart()
        assert set(replay.sample("t", 1000).data["n"]) == {*range(20), *range(100, 110)}


@pytest.mark.parametrize("where", [0, 9, 500, -500, -1])
@pytest.mark.parametrize("name", ["*0.segment", "snapshot"])
def test_a_flipped_bit_is_an_error_that_names_the_file_and_changes_nothing(serve, tmp_path, name, where):
    served = serve()
    fill(served, 100)
    (path,) = tmp_path.glob(f"replay/tables/t/{name}")
    data = bytearray(path.read_bytes())
    data[where] ^= 0x10
    path.write_bytes(data)
    with pytest.raises(InputError, match=f"{path}: is damaged"):
        served.start()
    assert path.read_bytes() == data


@pytest.mark.parametrize("which", [0, 1, -1, "snapshot"])
def test_a_missing_file_is_an_error(serve, tmp_path, which):
    served = serve(400)
    fill(served, 300)
    assert len(segments(tmp_path)) > 3
    (tmp_path / "replay/tables/t/snapshot" if which == "snapshot" else segments(tmp_path)[which]).unlink()
    with pytest.raises(InputError, match=r"replay/tables/t/.*missing"):
        served.start()


def test_disk_use_is_bounded_by_the_table(serve, tmp_path):
    served = serve(500)
    fill(served, 10_000)
    assert sum(path.stat().st_size for path in tmp_path.glob("replay/tables/t/*")) < 1.3 * 500 * 1008
    served.start()
    with served.connect() as replay:
        assert set(replay.sample("t", 20_000, fields=["n"]).data["n"]) == set(range(9500, 10_000))


def test_a_write_that_fails_is_refused_and_leaves_the_journal_whole(serve):
    served = serve()
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with served.connect() as replay:
        replay.add("t", wide(0, 10))
        resource.setrlimit(resource.RLIMIT_FSIZE, (15_000, limits[1]))
        try:
            replay.add("t", wide(10, 20))
            with pytest.raises(OSError, match=r"cannot write.*segment"):
                replay.flush()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
        replay.add("t", wide(20, 30))
        replay.flush()
        served.restart()
        assert set(replay.sample("t", 1000).data["n"]) == {*range(10), *range(20, 30)}


def test_a_folder_serves_one_server_and_one_set_of_fields(serve, tmp_path, monkeypatch):
    monkeypatch.setattr("replay_server.server.LOCK_SECONDS", 0.05)
    served = serve()
    with pytest.raises(InputError, match="in use by another replay server"):
        serve()
    fill(served, 10)
    with pytest.raises(InputError, match="the table declares"):
        Served(tmp_path, {"t": TableSpec(10, fields={"n": Field("int32")})})


def test_after_a_crash_writers_do_not_wait_for_samples_that_the_snapshot_missed(serve, tmp_path_factory):
    served = serve(samples_per_insert=1, slack=20)
    with served.connect() as replay:
        for start in range(0, 500, 10):
            replay.add("t", numbered(start, start + 10))
            replay.sample("t", 10)
        crashed = Served(shutil.copytree(served.folder, tmp_path_factory.mktemp("crashed") / "copy"), served.specs)
    with crashed.connect() as replay:
        replay.sample("t", 10)
        table = replay.status()["tables"]["t"]
    crashed.stop()
    assert table["inserted"] == 500 and 0 < table["credit"] <= 31
