"""A shard's folder that was emptied, or replaced by another, is refused."""

import json
import shutil

import pytest
from harness import train_small
from shards import Shards

import repertory
from deploy.shards import divide
from protocol.errors import InputError
from protocol.tables import TableSpec
from repertory._commands.fit import fit

SPEC = TableSpec(capacity=1000)


def filled(folder):
    table = Shards(folder, SPEC, 3)
    for first in range(0, 60, 10):
        table.add(range(first, first + 10))
    table.close()
    return folder / "replay"


def size(folder, shards=3):
    table = Shards(folder, SPEC, shards)
    try:
        return table.status().tables["t"].size
    finally:
        table.close()


def without_markers(replay):
    """Leave the folder as the first release wrote it."""
    for marker in replay.glob("**/shard.json"):
        marker.unlink()
    layout = json.loads((replay / "shards.json").read_text())
    del layout["id"]
    (replay / "shards.json").write_text(json.dumps(layout))


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()


def overwrite(folder, source):
    shutil.rmtree(folder)
    shutil.copytree(source, folder)


DAMAGES = {
    "an emptied shard": lambda replay: empty(replay / "shard-1"),
    "no tables": lambda replay: shutil.rmtree(replay / "shard-1/tables"),
    "an emptied table": lambda replay: empty(next(replay.glob("shard-2/tables/*"))),
    "no tables in the first": lambda replay: shutil.rmtree(replay / "tables"),
    "a copied shard": lambda replay: overwrite(replay / "shard-2", replay / "shard-1"),
    "copied tables": lambda replay: overwrite(replay / "shard-1/tables", replay / "tables"),
}


@pytest.mark.parametrize("markers", [True, False], ids=["markers", "first release"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_is_refused_every_time_and_a_restored_folder_opens(tmp_path, damage, markers):
    replay = filled(tmp_path)
    if not markers:
        without_markers(replay)
    backup = shutil.copytree(replay, tmp_path / "backup")
    DAMAGES[damage](replay)
    for _ in range(2):
        with pytest.raises(InputError, match=r"is missing|a copy"):
            size(tmp_path)
    overwrite(replay, backup)
    assert size(tmp_path) == 60


def test_a_shard_of_another_replay_is_refused(tmp_path):
    overwrite(filled(tmp_path / "a") / "shard-1", filled(tmp_path / "b") / "shard-1")
    with pytest.raises(InputError, match="shard-1 is a shard of another replay"):
        size(tmp_path / "a")


def test_a_shard_that_restarts_alone_notices_that_it_was_emptied(tmp_path):
    table = Shards(tmp_path, SPEC, 2)
    table.servers.pop().close()
    shutil.rmtree(tmp_path / "replay/shard-1/tables")
    with pytest.raises(InputError, match="snapshot is missing"):
        table.open(1)
    table.close()


def test_a_launch_that_ended_before_its_new_shards_opened_is_no_damage(tmp_path):
    filled(tmp_path)
    divide(tmp_path, {"t": SPEC}, 5)
    assert size(tmp_path, 5) == 60


def test_a_table_that_is_deleted_from_every_shard_starts_empty(tmp_path):
    for table in list(filled(tmp_path).glob("**/tables/t")):
        shutil.rmtree(table)
    assert size(tmp_path) == 0


def test_resume_and_fit_refuse_the_same_damage(tmp_path):
    trained = train_small(tmp_path / "run", {"replay.shards": 3, "stop.updates": 5, "evaluation.episodes": 0}).path
    for name, damage in DAMAGES.items():
        run = shutil.copytree(trained, tmp_path / name)
        damage(run / "replay")
        with pytest.raises(InputError, match="Restore replay/"):
            repertory.resume(run, settings={"stop.updates": 10}, serial=True)
        with pytest.raises(InputError, match="Restore replay/"):
            fit(run, 1, tmp_path / "fitted", {})
