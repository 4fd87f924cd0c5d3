"""server.json, which keeps the server's epoch (its count of starts) and weights versions rising across restarts."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec

from protocol.formats import files

FORMAT = 1
# Weights versions are reserved on disk in blocks, so that they only rise and yet cost no write each.
VERSION_BLOCK = 1000


class _Stored(msgspec.Struct):
    format: int
    epoch: int = 0
    reserved_versions: int = 0


class Ledger:
    """Opening it begins a new epoch. It then gives out weights versions above all that were given out before."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "server.json"
        used = self._path.exists() or (folder / "tables").exists()
        stored = files.read_json(self._path, _Stored, FORMAT) if used else _Stored(FORMAT)
        self.epoch = stored.epoch + 1
        self._last_version = stored.reserved_versions
        self._reserved = self._reserve(self._last_version + VERSION_BLOCK)
        self._writer = ThreadPoolExecutor(1)
        self._reserving: Future[int] | None = None

    def next_version(self, above: int) -> int:
        """A new weights version, higher than `above` and than every earlier one.

        The next block is reserved in the background, half a block early, so that nobody waits for the disk.
        """
        version = max(self._last_version, above) + 1
        while version > self._reserved:
            reserving = self._reserving or self._writer.submit(self._reserve, version + VERSION_BLOCK - 1)
            self._reserving = None
            self._reserved = reserving.result()
        if not self._reserving and version > self._reserved - VERSION_BLOCK // 2:
            self._reserving = self._writer.submit(self._reserve, self._reserved + VERSION_BLOCK)
        self._last_version = version
        return version

    def _reserve(self, versions: int) -> int:
        """Record on disk that versions up to this one may be in use, and return it."""
        files.write_json(self._path, _Stored(FORMAT, self.epoch, versions))
        return versions

    def close(self) -> None:
        self._writer.shutdown()
