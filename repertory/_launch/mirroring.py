"""Pairs a launch with its mirror: fetches the run where the folder lacks it, and makes this launch the only head."""

import itertools
import os
import secrets
import time
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path

import tomli_w

from protocol.errors import InputError
from protocol.formats.files import GITIGNORE, write_atomically
from protocol.formats.mirror import FORMAT, RECORD, Manifest, MirrorRecord
from protocol.formats.run_folder import RunFolder
from protocol.secrets import with_secrets
from repertory._launch.named_code import Named
from repertory._launch.prepare import claim, clear_killed_launch
from repertory._launch.supervisor_process import Launch
from repertory._launch.trust import is_trusted, record_named
from repertory._mirror.background import COPY_SECONDS
from repertory._mirror.mirror import Mirror
from repertory._mirror.stores import checked_url
from repertory._mirror.writer import Writer

# A head that has sent nothing for this long is taken to be lost. Should it be alive after all, it stops.
LOST_SECONDS = 2.5 * COPY_SECONDS
# RUN/superseded-N has what the folder held before it took a newer state from the mirror.
SUPERSEDED = "superseded-"


@dataclass(frozen=True)
class MirrorFlags:
    """`--mirror` and `--mirror-replay`. Where one is None, a run that continues keeps what it had."""

    url: str | os.PathLike[str] | None = None
    replay: bool | None = None


NO_FLAGS = MirrorFlags()


@dataclass(frozen=True)
class Pairing:
    """A mirror that a launch may write, and the record that its folder is to get."""

    mirror: Mirror
    record: MirrorRecord
    answered: bool = True  # if not, the run trains, and claims the mirror once the store is back

    def attach(self, launch: Launch) -> Launch:
        """Claim the mirror for a prepared launch. If that fails, the launch is given up."""
        try:
            writer = self._writer(launch.folder)
            if self.answered:
                with self.mirror.reached():
                    writer.claim()
            launch.folder.log(f"Mirroring to {self.mirror.url}, {'with' if self.record.replay else 'without'} replay")
        except BaseException:
            os.close(launch.lock)
            raise
        return replace(launch, mirrored=True)

    def complete(self, folder: RunFolder) -> None:
        """Copy a finished run, unless the mirror has its end already."""
        record = self.record
        lock = folder.lock()
        try:
            with self.mirror.reached():
                newest = self.mirror.newest()
                if not (newest and newest.closed and (newest.head, newest.replay) == (record.heads[-1], record.replay)):
                    self._writer(folder).copy(closed=True)
        finally:
            os.close(lock)

    def _writer(self, folder: RunFolder) -> Writer:
        self.record.heads.append(secrets.token_hex(8))
        folder.write_mirror_record(self.record)
        record_named(_named(self.mirror.url, folder))
        return Writer(folder, self.mirror, self.record)


def pair(out: str | Path | None, flags: MirrorFlags, resume: bool) -> Pairing | None:
    """Check that a launch in `out` may write its mirror. Returns None if it has none. Nothing is claimed yet.

    With `resume`, the mirror's run is fetched if `out` lacks it, or holds a state from which another head has gone on.
    """
    folder = None if out is None else RunFolder(Path(out).expanduser().absolute())
    stored = folder.mirror_record() if folder and resume else None
    url = _chosen_url(folder, flags, stored)
    if url is None:
        return None
    mirror = Mirror(url)
    record = stored or MirrorRecord(FORMAT, url, secrets.token_hex(8))
    has_run = bool(folder and resume and folder.config.exists())
    answered = True
    with mirror.reached():
        try:
            newest = mirror.newest()
        except OSError as error:
            if not (has_run and stored and stored.url == url):
                raise
            print(f"Warning: the mirror {url} does not answer, and the run goes on: {error}", flush=True)
            answered = False
        else:
            if newest is None:
                mirror.check_usable()
                record.time = None
            elif not (has_run and record.continues(newest)):
                _check_same_run(mirror, newest, folder if resume else None, stored)
                newest = _once_free(mirror, newest)
                if folder and newest.files:
                    record = _fetch(mirror, newest, folder)
                else:  # its head was lost before the first copy
                    record = MirrorRecord(FORMAT, url, record.run, newest.replay, [newest.head], newest.number)
    record.url = url
    if flags.replay is not None:
        record.replay = flags.replay
    return Pairing(mirror, record, answered)


def _chosen_url(folder: RunFolder | None, flags: MirrorFlags, stored: MirrorRecord | None) -> str | None:
    if flags.url is not None:
        url = checked_url(flags.url)
        if folder and Path(url).is_absolute() and Path(url).resolve().is_relative_to(folder.path.resolve()):
            raise InputError(f"the mirror {url} is inside the run's folder, and would be lost with it")
        return url
    if folder and stored:
        if not is_trusted(_named(stored.url, folder)):
            raise InputError(
                f"{folder.path} names the mirror {stored.url!r}, to which you have not mirrored this folder. "
                f"Give it again with --mirror, or delete {RECORD} to go on without one"
            )
        return checked_url(stored.url)
    if flags.replay:
        raise InputError("--mirror-replay needs --mirror")
    return None


def _named(url: str, folder: RunFolder) -> Named:
    """With the folder's path, so that a copy of a run does not take over the mirror of the original unasked."""
    return Named("mirror", url, context=str(folder.path.resolve()))


def _check_same_run(mirror: Mirror, newest: Manifest, folder: RunFolder | None, stored: MirrorRecord | None) -> None:
    """Refuse a mirror that holds another run than the one that `folder` is to continue. None starts a new run."""
    if not newest.files:
        return
    if folder is None:
        raise InputError(
            f"the mirror {mirror.url} holds a run already. Continue it with --out RUN --resume, or choose another"
        )
    if folder.config.exists() and not (stored and stored.run == newest.run):
        raise InputError(f"the mirror {mirror.url} holds another run than {folder.path}. Choose another of the two")


def _once_free(mirror: Mirror, newest: Manifest) -> Manifest:
    """Wait until the head of `newest` counts as lost, and return the last manifest. Refuses a head that is at work."""
    if newest.closed:
        return newest
    sent = mirror.last_object_time()
    # The other head's clock may be ahead, so the wait is bounded by this one's too.
    seconds = min(LOST_SECONDS, max(sent, newest.time) + LOST_SECONDS - time.time())
    deadline = time.monotonic() + seconds
    if seconds > 0:
        print(f"Waiting up to {seconds:.0f} s to see whether the head on {newest.host!r} is lost", flush=True)
    while time.monotonic() < deadline:
        time.sleep(0.5)
        now = mirror.newest()
        if now and now.closed and now.head == newest.head:
            return now
        if now != newest or mirror.last_object_time() > sent:
            raise InputError(f"a head on {newest.host!r} is writing the mirror {mirror.url}. Stop that run first")
    return newest


def _fetch(mirror: Mirror, newest: Manifest, folder: RunFolder) -> MirrorRecord:
    """Fill the folder from the mirror. Until the last step its record continues no copy, so a kill loses nothing."""
    if (folder.path / RECORD).exists():
        lock = folder.lock()
    else:
        clear_killed_launch(folder)
        _, lock = claim(folder.path)
    try:
        folder.write_mirror_record(MirrorRecord(FORMAT, mirror.url, newest.run))
        aside = _set_aside(folder)
        manifest = mirror.fetch(folder.path)
        if aside and aside.config.exists():
            _restore_secrets(folder, aside)
        if not any(name.startswith("replay/") for name in manifest.files):
            folder.replay_left_out.touch()
        age = max(0.0, time.time() - manifest.time)
        state = f"{age:,.0f} s ago on {manifest.host!r}, after {folder.saved_status().updates:,} updates"
        lines = [f"Fetched the run from {mirror.url}, as it was {state}"]
        if aside:
            lines.append(
                f"Warning: another head has gone on with this run. What this folder held, after "
                f"{aside.saved_status().updates:,} updates, is now in {aside.path}"
            )
        for line in lines:
            folder.log(line)
            print(line, flush=True)
        record = MirrorRecord(
            FORMAT, mirror.url, manifest.run, manifest.replay, [manifest.head], manifest.number, manifest.time
        )
        folder.write_mirror_record(record)
        record_named(_named(mirror.url, folder))
        return record
    finally:
        os.close(lock)


def _restore_secrets(folder: RunFolder, earlier: RunFolder) -> None:
    fetched, own = (tomllib.loads(one.config.read_text(encoding="utf-8-sig")) for one in (folder, earlier))
    write_atomically(folder.config, tomli_w.dumps(with_secrets(fetched, own)).encode(), mode=0o600)


def _set_aside(folder: RunFolder) -> RunFolder | None:
    """Move the folder's run to a new folder inside it, and return that. None if there was nothing to move."""
    stay = ("lock", RECORD, GITIGNORE)
    paths = [path for path in folder.path.iterdir() if path.name not in stay and not path.name.startswith(SUPERSEDED)]
    if not paths:
        return None
    aside = next(path for n in itertools.count(1) if not (path := folder.path / f"{SUPERSEDED}{n}").exists())
    aside.mkdir()
    (aside / GITIGNORE).write_text("*\n")  # it has keys
    for path in sorted(paths, key=lambda path: path != folder.config):  # without its config, the rest is no run
        path.rename(aside / path.name)
    return RunFolder(aside)
