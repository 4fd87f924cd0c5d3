"""Starting and resuming runs. All that can be refused is, before a folder changes or Ray starts."""

import itertools
import math
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import tomli_w
from msgspec.structs import replace

from deploy.placement import LOCAL, Placement
from deploy.roles import check_devices, check_playable, serves_act
from deploy.supervisor import Supervisor
from learner.checkpoints import Checkpoints, read_latest, warm_start
from protocol.algorithm import Algorithm
from protocol.checkpoint import Counters
from protocol.errors import InputError
from protocol.messages import WeightsInfo
from protocol.run_folder import STATUS_FORMAT, RunFolder, RunStatus
from protocol.settings import Section, StopSettings
from repertory._build import build_algorithm
from repertory._config import read_settings
from repertory._memory import check_room
from repertory._views.console import RunConsole
from repertory._views.history import write_scores

# What stored replay and checkpoints were made for.
FIXED_BY_REPLAY = ("env.id", "env.history", "env.channels", "algorithm.name")


@dataclass(frozen=True)
class Launch:
    """A run that is ready to go, and whose folder this process has locked."""

    algorithm: Algorithm[Section]
    folder: RunFolder
    lock: int
    origin: float
    log_start: int  # where this launch's lines begin in learner.log

    def supervise(self, placement: Placement) -> None:
        """In this process, until the run ends."""
        try:
            with RunConsole(self.folder, self.log_start) as console:
                Supervisor(self.algorithm, self.folder, self.origin, placement, console.show).run()
            write_scores(self.folder)
        finally:
            os.close(self.lock)

    def spawn(self, placement: Placement, detach: bool) -> "subprocess.Popen[bytes]":
        """In a process of its own, which takes over the lock."""
        paths = [str(Path(entry).absolute()) for entry in sys.path]
        order = msgspec.json.encode([str(self.folder.path), self.lock, self.origin, self.log_start, placement, paths])
        self.folder.logs.mkdir(exist_ok=True)
        with (self.folder.logs / "supervisor.log").open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "repertory._supervise", order],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL if detach else None,
                stderr=log,
                pass_fds=[self.lock],
                start_new_session=detach,
            )
        os.close(self.lock)
        return process


def prepare_new(
    source: str | Path, changes: Mapping[str, Any], out: str | Path | None, began: float, placement: Placement = LOCAL
) -> Launch:
    settings = read_settings(source, changes)
    path = _free_name(Path(source).stem) if out is None else Path(out).expanduser()
    check_unused(path)
    if settings.learner.init_from:
        start = Path(settings.learner.init_from).expanduser().absolute()
        start = RunFolder.open(start).checkpoint("latest") if start.is_dir() else start
        settings = replace(settings, learner=replace(settings.learner, init_from=str(start)))
    algorithm = build_algorithm(settings)
    notices = check_runnable(algorithm, path, placement)
    if settings.learner.init_from:
        warm_start(algorithm.networks(), Path(settings.learner.init_from))
    folder, lock = claim(path)
    try:
        return _commit(algorithm, folder, lock, RunStatus(STATUS_FORMAT), began, [f"Training in {path}", *notices])
    except BaseException:
        os.close(lock)
        raise


def claim(path: Path) -> tuple[RunFolder, int]:
    """Make a new run's folder, and lock it."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {path}: {error.strerror}") from None
    folder = RunFolder(path.absolute())
    lock = folder.lock()
    try:
        check_unused(path)  # another launch may have taken it meanwhile
    except InputError:
        os.close(lock)
        raise
    return folder, lock


def rebuild(folder: RunFolder, changes: Mapping[str, Any]) -> Algorithm[Section]:
    """A run's algorithm with changed settings, as long as its stored replay still suits them."""
    old, new = (build_algorithm(read_settings(folder.config, one)) for one in ({}, changes))
    advice = f"Start a new run with --init-from {folder.path}"
    before, after = msgspec.to_builtins(old.run), msgspec.to_builtins(new.run)
    for section, name in (key.split(".") for key in FIXED_BY_REPLAY):
        if before[section][name] != after[section][name]:
            raise InputError(f"{section}.{name} cannot change on resume or fit. {advice}")
    if old.tables().keys() != new.tables().keys():
        raise InputError(f"these settings need other tables than replay holds. {advice}")
    if any(spec.fields != new.tables()[name].fields for name, spec in old.tables().items()):
        raise InputError(f"these settings give rows of another shape than replay holds. {advice}")
    if new.cut.unroll and new.cut != old.cut:
        raise InputError(f"replay holds unrolls of {old.cut.length} steps, not {new.cut.length}. {advice}")
    if new.cut.after > old.cut.after:
        raise InputError(f"these settings read {new.cut.after} steps ahead, and replay holds {old.cut.after}. {advice}")
    return new


def prepare_resume(
    run: str | Path, changes: Mapping[str, Any], minutes: float | None, began: float, placement: Placement = LOCAL
) -> Launch:
    folder = RunFolder(RunFolder.open(run).path.absolute())
    lock = folder.lock()
    try:
        status = folder.saved_status()
        more = {} if minutes is None else {"stop.minutes": status.seconds / 60 + minutes}
        algorithm = rebuild(folder, {**changes, **more})
        if latest := read_latest(folder):
            networks = algorithm.networks()
            Checkpoints(folder, algorithm.run.learner, networks, algorithm.jobs(networks)).restore(latest)
        for table in (folder.replay / "tables" / name for name in algorithm.tables()):
            if status.env_steps and not table.exists():
                raise InputError(f"{table} is missing. Start a new run from the weights with --init-from {run}")
        algorithm = _with_budget(algorithm, status, latest.counters if latest else Counters(WeightsInfo()), minutes)
        lines = [f"Resuming {run} at {status.env_steps:,} env steps", *check_runnable(algorithm, folder.path, placement)]
        fresh = replace(
            status,
            state="starting",
            reason="",
            pid=0,
            launch=status.launch + 1,
            learners=[],
            actors=[],
            evaluators=[],
            services=[],
            replay=[],
        )
        folder.record_event("resume", status)
        return _commit(algorithm, folder, lock, fresh, began - status.seconds, lines)
    except BaseException:
        os.close(lock)
        raise


def _with_budget(
    algorithm: Algorithm[Section], status: RunStatus, latest: Counters, minutes: float | None
) -> Algorithm[Section]:
    """More minutes lift the other limits that are reached. Without them, such a limit refuses the resume."""
    stop = algorithm.run.stop
    score = -math.inf if latest.score is None else latest.score
    used = {"minutes": status.seconds / 60, "steps": status.env_steps, "updates": latest.updates}
    reached = [name for name, amount in used.items() if 0 < getattr(stop, name) <= amount]
    reached += ["score"] if score >= stop.score else []
    if reached and not minutes:
        raise InputError(f"the run has reached stop.{reached[0]}. Raise that with --set, or give it more --minutes")
    lifted = replace(stop, **{name: getattr(StopSettings(), name) for name in reached})
    return build_algorithm(replace(algorithm.run, stop=lifted)) if reached else algorithm


def _free_name(stem: str) -> Path:
    return next(path for number in itertools.count(1) if not (path := Path("runs", f"{stem}-{number}")).exists())


def check_unused(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(entry.name != "lock" for entry in path.iterdir())):
        raise InputError(
            f"{path} exists and is not an empty folder. Choose another --out, or `repertory resume {path}`"
        )


def check_runnable(algorithm: Algorithm[Section], path: Path, placement: Placement = LOCAL) -> list[str]:
    """Refuse what could not run. Returns lines for the log."""
    run = algorithm.run
    notices = check_devices(run, placement)
    check_playable(algorithm, run.actors.count)
    serves_act(algorithm)
    algorithm.networks()
    for name, spec in algorithm.tables().items():
        spec.check(name)
    if not run.learner.publish_every and all(spec.order != "sweep" for spec in algorithm.tables().values()):
        raise InputError("learner.publish_every is 0, which waits for a sweep's end, but replay is not read in sweeps")
    try:
        tomli_w.dumps({"kwargs": run.env.kwargs, **run.env.task_kwargs})
    except TypeError as error:
        raise InputError(f"env.kwargs must be values that TOML can hold: {error}") from None
    return [*notices, check_room(algorithm, path)]


def _commit(
    algorithm: Algorithm[Section],
    folder: RunFolder,
    lock: int,
    status: RunStatus,
    origin: float,
    lines: list[str],
) -> Launch:
    log_start = folder.learner_log.stat().st_size if folder.learner_log.exists() else 0
    folder.write_status(replace(status, seconds=time.time() - origin), durable=True)
    folder.write_config(algorithm.run)
    for line in lines:
        folder.log(line)
    return Launch(algorithm, folder, lock, origin, log_start)
