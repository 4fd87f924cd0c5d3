"""Shows a mirror as a run folder, for the commands that only read one."""

import os
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from protocol.errors import InputError
from protocol.formats.mirror import Manifest, MirrorStatus
from protocol.formats.run_folder import ENDED, RunFolder, RunStatus
from repertory._mirror.mirror import MANIFESTS, Mirror

REFRESH_SECONDS = 2.0
# A head that has sent no copy for this long counts as silent.
SILENT_SECONDS = 25.0
# The files that each kind of reader needs, beside the config and the status.
LOG = ("learner.log",)
HISTORY = ("metrics.jsonl", "provenance.json", "spaces.json", "episode.gif")


def for_agent(checkpoint: str | int | None) -> list[str]:
    """The files that `load` needs for this checkpoint, or for the default one."""
    names = ["latest", "best"] if checkpoint is None else [checkpoint]
    return [*HISTORY, *(RunFolder(Path()).checkpoint(name).as_posix() for name in names)]


def is_mirror(run: str | os.PathLike[str]) -> bool:
    path = Path(run).expanduser()
    return "://" in os.fspath(run) or ((path / MANIFESTS).is_dir() and not RunFolder(path).config.exists())


@contextmanager
def viewing(run: str | os.PathLike[str], names: Collection[str] = ()) -> Iterator[RunFolder]:
    """Yield the folder of `run`. For a mirror that is a temporary one, with the config, the status and `names`."""
    if not is_mirror(run):
        yield RunFolder.open(os.fspath(run))
        return
    mirror = Mirror(run)
    wanted = {"config.toml", "status.json", *names}
    with tempfile.TemporaryDirectory(prefix="repertory-mirror-") as path:
        try:
            follower = _Follower(mirror, Path(path), wanted.__contains__)
            for name in follower.manifest.files:  # empty stand-ins, so that the folder lists every checkpoint
                if Path(name).parent.name == "checkpoints" and name not in wanted:
                    Path(path, "checkpoints").mkdir(exist_ok=True)
                    Path(path, name).touch()
            yield MirroredFolder(Path(path), follower)
        except InputError as error:
            raise InputError(str(error).replace(path, mirror.url)) from None


class _Follower:
    """Keeps some files of a mirror's newest copy in a local folder."""

    def __init__(self, mirror: Mirror, path: Path, wanted: Callable[[str], bool]) -> None:
        self.url = mirror.url
        self._fetch = partial(mirror.fetch, path, wanted)
        with mirror.reached():
            self.manifest = self._fetch()
        self._due = time.monotonic() + REFRESH_SECONDS

    def refreshed(self) -> Manifest:
        if not self.manifest.closed and time.monotonic() > self._due:
            with suppress(OSError):  # a watcher keeps the copy that it has, and sees it age
                self.manifest = self._fetch()
            self._due = time.monotonic() + REFRESH_SECONDS
        return self.manifest


@dataclass(frozen=True)
class MirroredFolder(RunFolder):
    """A run folder that follows a mirror whenever it is asked whether the run is live."""

    follower: _Follower

    @property
    def name(self) -> str:
        return self.follower.url

    @property
    def live(self) -> bool:
        return not self.follower.refreshed().closed

    def status(self) -> RunStatus:
        manifest = self.follower.refreshed()
        age = max(0.0, time.time() - manifest.time)
        status = self.saved_status()
        status.mirror = MirrorStatus(self.name, age)
        if status.state not in ENDED and manifest.closed:
            status.state = "failed"
            status.reason = "its supervisor is gone. `repertory train --resume` continues it"
        elif status.state not in ENDED and age > SILENT_SECONDS:
            status.silent = {"supervisor": age}
        return status
