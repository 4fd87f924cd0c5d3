"""How a replay folder is divided among shards, which shards.json records."""

from collections.abc import Collection
from pathlib import Path

from msgspec import Struct

from protocol.errors import InputError
from protocol.formats import files

FORMAT = 1


class Layout(Struct, frozen=True):
    format: int = FORMAT
    shards: int = 1
    tables: tuple[str, ...] = ()  # those that are divided
    id: str = ""  # random, and in each shard's own marker too. Empty if the shards have no markers

    @staticmethod
    def stored(folder: Path) -> "Layout":
        path = folder / "shards.json"
        divided = path.exists() or (shard_folder(folder, 1) / "server.json").exists()
        return files.read_json(path, Layout, FORMAT) if divided else Layout()

    def store(self, folder: Path) -> None:
        files.write_json(folder / "shards.json", self)

    def check_change(self, folder: Path, shards: int, whole: Collection[str]) -> None:
        """Refuse to go on with `shards` shards and these tables undivided, if stored items would be left out."""
        if shards < self.shards:
            raise InputError(
                f"{folder} is divided among {self.shards} shards, and {shards} would leave items out. "
                f"Use {self.shards} shards or more"
            )
        for shard in range(1, self.shards):
            if not shard_folder(folder, shard).is_dir():
                raise InputError(f"{shard_folder(folder, shard)} is missing. Restore it from a copy")
        for name in self.tables:
            if name in whole:
                raise InputError(
                    f"table {name!r} in {folder} is divided among shards, so it cannot become a sweep or get a "
                    "max_lag, which need it on one"
                )


def shard_folder(folder: Path, shard: int) -> Path:
    """A shard's journal. The first keeps its own where a single server does, so shards can be added later."""
    return folder / f"shard-{shard}" if shard else folder
