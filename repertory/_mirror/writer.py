"""Copies a run folder to its mirror, for as long as no other head has taken that over."""

import socket
import time
from collections import deque
from collections.abc import Iterator

from protocol.errors import InputError
from protocol.formats.mirror import FORMAT, Manifest, MirrorRecord, Part
from protocol.formats.run_folder import RunFolder
from repertory._mirror.mirror import Mirror, digest
from repertory._mirror.moment import OpenFile, opened_files

# Only changed parts are sent, so a file that grows a line at a time has small ones.
PART_BYTES = 2**23
LOG_PART_BYTES = 2**18
KEPT_COPIES = 6  # so that a reader has a minute in which to fetch one


class TakenOverError(InputError):
    """The mirror holds a copy that this folder does not continue."""

    def __init__(self, url: str, manifest: Manifest) -> None:
        super().__init__(f"another head, on {manifest.host!r}, has taken over the mirror {url}")


class Writer:
    """Writes copies as the last of `record.heads`, and keeps `record` in the folder up to date."""

    def __init__(self, folder: RunFolder, mirror: Mirror, record: MirrorRecord) -> None:
        self._folder = folder
        self._mirror = mirror
        self._record = record
        self._kept: deque[Manifest] = deque(maxlen=KEPT_COPIES)
        self._stored: dict[str, Part] = {}  # by digest: the newest copy's parts, and those sent since
        self._digests: dict[tuple[int, ...] | None, list[str]] = {}  # of the parts of each file, by its version
        self.progressed = time.monotonic()  # when a part was last read or sent

    def claim(self) -> None:
        """Become the mirror's head, by repeating its newest copy. An earlier head can then write no more."""
        newest = self._follow_newest()
        number = newest.number + 1 if newest else 1
        self._commit(number, newest.files if newest else {}, newest.time if newest else time.time(), closed=False)

    def copy(self, closed: bool = False) -> None:
        """Send what has changed, and commit it. `closed` marks the launch's last copy."""
        newest = self._follow_newest()
        number = newest.number + 1 if newest else 1
        now = time.time()
        with opened_files(self._folder, self._record.replay) as opened:
            files = {name: list(self._parts(name, one, number)) for name, one in opened.items()}
            self._digests = {
                one.version: [part.sha256 for part in files[name]] for name, one in opened.items() if one.version
            }
        self._commit(number, files, now, closed)
        self._mirror.prune(self._kept)

    def _follow_newest(self) -> Manifest | None:
        """Read the newest manifest. It may be one of ours that arrived after its request had timed out."""
        newest = self._mirror.newest()
        if newest is None:  # it is new, or somebody has emptied it
            self._kept.clear()
            self._stored = {}
        elif not self._record.continues(newest):
            raise TakenOverError(self._mirror.url, newest)
        elif newest not in self._kept:
            self._keep(newest)
        return newest

    def _keep(self, manifest: Manifest) -> None:
        self._kept.append(manifest)
        self._stored = {part.sha256: part for parts in manifest.files.values() for part in parts}

    def _parts(self, name: str, opened: OpenFile, number: int) -> Iterator[Part]:
        """Yield the parts of a file, and send those that the mirror lacks."""
        digests = self._digests.get(opened.version)
        if digests and all(one in self._stored for one in digests):
            yield from (self._stored[one] for one in digests)
            return
        step = PART_BYTES if name.startswith(("checkpoints/", "replay/")) else LOG_PART_BYTES
        for start in range(0, opened.size, step):
            data = opened.file.read(min(step, opened.size - start))
            sha256 = digest(data)
            if sha256 not in self._stored:
                self._stored[sha256] = self._mirror.send(data, number, self._record.heads[-1])
            self.progressed = time.monotonic()
            yield self._stored[sha256]

    def _commit(self, number: int, files: dict[str, list[Part]], read_at: float, closed: bool) -> None:
        record = self._record
        head = record.heads[-1]
        manifest = Manifest(
            FORMAT, record.run, head, number, socket.gethostname(), read_at, closed, record.replay, files
        )
        record.number = max(record.number, number)
        self._folder.write_mirror_record(record)  # first, so that after a kill the folder knows this copy as its own
        if not self._mirror.commit(manifest):
            self._follow_newest()
            raise OSError("the store did not keep a manifest")
        self._keep(manifest)
        record.time = read_at if files else None
        record.problem = ""
        self._folder.write_mirror_record(record)
