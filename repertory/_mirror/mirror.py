"""What a mirror holds: `objects/`, the parts of files, and `manifests/`, each of which lists one whole copy of the run.

The manifest with the highest number counts. A store lets only one writer create each number, and that is the lock.
"""

import hashlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from protocol.errors import InputError, check_format
from protocol.formats.files import sync
from protocol.formats.mirror import FORMAT, MIRRORED, OBJECT, Manifest, Part
from repertory._mirror.stores import checked_url, open_store

MANIFESTS = "manifests"
OBJECTS = "objects"
# How often a reader starts again, because the head has deleted a copy that newer ones replaced.
ATTEMPTS = 5
OLDER_COPY = f"Delete the last file in {MANIFESTS}/ to use the copy before"
_MANIFEST = re.compile(r"([0-9]{12})\.json")


class Mirror:
    """Reads and writes the objects of the mirror at a URL. A failure of the store is an OSError."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.url = checked_url(url)
        self._store = open_store(self.url)

    @contextmanager
    def reached(self) -> Iterator[None]:
        """Turn a failure of the store into an InputError that names the mirror."""
        try:
            yield
        except OSError as error:
            raise InputError(f"the mirror {self.url} cannot be used: {error}") from None

    def numbers(self) -> list[int]:
        """Those of the manifests, in ascending order."""
        return sorted(int(match[1]) for match in map(_MANIFEST.fullmatch, self._store.names(MANIFESTS)) if match)

    def newest(self) -> Manifest | None:
        """The manifest that counts, or None if there is none."""
        for _ in range(ATTEMPTS):
            if not (numbers := self.numbers()):
                return None
            with suppress(FileNotFoundError):
                return self._manifest(numbers[-1])
        raise OSError("it lists a manifest that it does not hold")

    def _manifest(self, number: int) -> Manifest:
        source = f"{self.url}: {_manifest_name(number)}"
        data = self._store.read(_manifest_name(number))
        try:
            check_format(source, msgspec.json.decode(data, type=dict).get("format"), FORMAT)
            manifest = msgspec.json.decode(data, type=Manifest)
        except msgspec.DecodeError as error:
            raise InputError(f"{source} is damaged: {error}. Delete it to use the copy before") from None
        for name, parts in manifest.files.items():
            if not (MIRRORED.fullmatch(name) and all(OBJECT.fullmatch(part.object) for part in parts)):
                raise InputError(f"{source} lists {name[:200]!r}, which is no file of a run or is outside the mirror")
        if manifest.number != number or (manifest.files and "config.toml" not in manifest.files):
            raise InputError(f"{source} is damaged. Delete it to use the copy before")
        return manifest

    def last_object_time(self) -> float:
        """The Unix time at which a head last began to send an object, by its own clock."""
        matches = map(OBJECT.fullmatch, self._store.names(OBJECTS))
        return max((int(match[2]) / 1e9 for match in matches if match), default=0.0)

    def check_usable(self) -> None:
        """Refuse a place that holds other files, cannot be written, or would let two heads write one manifest."""
        others = [name for name in self._store.names("") if name not in (MANIFESTS, OBJECTS, "lost+found")]
        if others := [name for name in others if not name.startswith(".")]:
            raise InputError(f"{self.url} holds {min(others)!r}, so it is no mirror. Give each run a place of its own")
        probe = f"{OBJECTS}/{self.send(b'probe', 0, secrets.token_hex(8)).object}"
        try:
            self._store.create(probe, b"again")
        except FileExistsError:
            return
        finally:
            self._store.remove([probe])
        raise InputError(f"{self.url} ignores conditional writes, so two heads could write it at once")

    def send(self, data: bytes, number: int, head: str) -> Part:
        """Store a part for the copy `number`, under a name that is never used again."""
        name = f"{number}-{time.time_ns()}-{head}"
        with suppress(FileExistsError):  # the client has repeated a request that had arrived
            self._store.create(f"{OBJECTS}/{name}", data)
        return Part(name, len(data), digest(data))

    def commit(self, manifest: Manifest) -> bool:
        """Make this the manifest that counts. Returns False if another was first."""
        with suppress(FileExistsError):
            self._store.create(_manifest_name(manifest.number), msgspec.json.encode(manifest))
        return self.newest() == manifest  # its number may also have been free because it is long past

    def prune(self, kept: Collection[Manifest]) -> None:
        """Delete all that is older than the newest of these committed copies, and that none of them needs.

        That is safe even if another head has taken over: later copies use only that copy's parts, and newer ones.
        """
        numbers = {manifest.number for manifest in kept}
        needed = {part.object for manifest in kept for parts in manifest.files.values() for part in parts}
        self._store.remove([_manifest_name(old) for old in self.numbers() if old < max(numbers) and old not in numbers])
        unneeded = []
        for name in self._store.names(OBJECTS):
            match = OBJECT.search(name)  # which also finds the partial file that a kill has left in a folder
            if match and int(match[1]) <= max(numbers) and name not in needed:
                unneeded.append(f"{OBJECTS}/{name}")
        self._store.remove(unneeded)

    def fetch(self, folder: Path, wanted: Callable[[str], bool] = lambda name: True) -> Manifest:
        """Bring the `wanted` files of the newest copy into `folder`, with config.toml last. Returns its manifest."""
        fetched: set[str] = set()
        for _ in range(ATTEMPTS):
            manifest = self.newest()
            if not (manifest and manifest.files):
                raise InputError(f"{self.url} holds no mirror of a run")
            names = sorted(filter(wanted, manifest.files), key=lambda name: name == "config.toml")
            size = sum(part.size for name in names if name not in fetched for part in manifest.files[name])
            if size > shutil.disk_usage(folder).free:
                raise InputError(f"{self.url} holds {size:,} bytes, for which {folder} has no room")
            for name in fetched.difference(names):
                (folder / name).unlink(missing_ok=True)
            try:
                for name in names:
                    self._fetch_file(manifest.files[name], folder / name)
                    fetched.add(name)
            except FileNotFoundError:
                if self.newest() == manifest:
                    raise InputError(f"{self.url} is damaged: a part of {name} is missing. {OLDER_COPY}") from None
            else:
                return manifest
        raise InputError(f"{self.url} is replaced faster than it can be fetched")

    def _fetch_file(self, parts: list[Part], path: Path) -> None:
        """Write the file atomically. Parts that an earlier version at `path` has are taken from there."""
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        with (path if path.exists() else Path(os.devnull)).open("rb") as old, partial.open("wb") as new:
            for part in parts:
                data = old.read(part.size)
                if digest(data) != part.sha256:
                    data = self._store.read(f"{OBJECTS}/{part.object}")
                if (len(data), digest(data)) != (part.size, part.sha256):
                    raise InputError(f"{self.url} is damaged: the checksum of {path.name} does not match. {OLDER_COPY}")
                new.write(data)
        sync(partial)
        partial.replace(path)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _manifest_name(number: int) -> str:
    return f"{MANIFESTS}/{number:012}.json"
