"""Starting and resuming runs. All that can be refused is, before a folder changes or Ray starts."""

import itertools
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
from learner.checkpoints import read_latest
from protocol.errors import InputError
from protocol.experiment import Experiment
from protocol.formats.checkpoint import Checkpoint, Counters
from protocol.formats.run_folder import STATUS_FORMAT, RunFolder, RunStatus
from protocol.messages import WeightsInfo
from protocol.settings import Settings
from repertory._launch.build import build_experiment
from repertory._launch.changes import check_warm_start, rebuild, rescoring
from repertory._launch.config import read_settings
from repertory._launch.limits import check_message_sizes
from repertory._launch.memory import check_room
from repertory._launch.resume import (
    SetAside,
    check_access_files,
    check_best,
    check_restorable,
    read_kept,
    read_trained,
    with_budget,
)
from repertory._launch.stored_replay import check_replay, mend
from repertory._views.console import RunConsole
from repertory._views.history import write_scores


@dataclass(frozen=True)
class Launch:
    """A run that is ready to go, and whose folder this process has locked."""

    experiment: Experiment
    folder: RunFolder
    lock: int
    origin: float
    log_start: int  # where this launch's lines begin in learner.log

    def supervise(self, placement: Placement) -> None:
        """In this process, until the run ends."""
        try:
            with RunConsole(self.folder, self.log_start) as console:
                Supervisor(self.experiment, self.folder, self.origin, placement, console.show).run()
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
                [sys.executable, "-P", "-m", "repertory._launch.supervise", order],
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
    experiment = build_experiment(with_start_file(settings))
    notices = check_runnable(experiment, path, placement)
    if settings.learner.init_from:
        check_warm_start(experiment)
    folder, lock = claim(path)
    try:
        return _commit(experiment, folder, lock, RunStatus(STATUS_FORMAT), began, [f"Training in {path}", *notices])
    except BaseException:
        os.close(lock)
        raise


def with_start_file(settings: Settings) -> Settings:
    """With `learner.init_from` as the absolute path of a checkpoint."""
    if not settings.learner.init_from:
        return settings
    start = Path(settings.learner.init_from).expanduser().absolute()
    if start.is_dir():
        source = RunFolder.open(start)
        read_latest(source)  # its error names the other checkpoints
        start = source.checkpoint("latest")
    return replace(settings, learner=replace(settings.learner, init_from=str(start)))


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


def prepare_resume(
    run: str | Path,
    changes: Mapping[str, Any],
    minutes: float | None,
    began: float,
    placement: Placement = LOCAL,
    checkpoint: str = "latest",
) -> Launch:
    folder = RunFolder(RunFolder.open(run).path.absolute())
    lock = folder.lock()
    try:
        status = folder.saved_status()
        more = {} if minutes is None else {"stop.minutes": status.seconds / 60 + minutes}
        old, experiment = rebuild(folder, {**changes, **more})
        saved = read_trained(folder, status) if checkpoint == "latest" else read_kept(folder, checkpoint)
        lines = [f"Resuming {run} at {status.env_steps:,} env steps"]
        if saved:
            lines += check_restorable(folder, old, experiment, saved)
        elif experiment.run.learner.init_from:
            experiment = build_experiment(with_start_file(experiment.run), like=experiment)
            check_warm_start(experiment)
        counters = saved.counters if saved else Counters(WeightsInfo())
        if causes := rescoring(old.run, experiment):
            counters = replace(counters, score=None, best_return=None)
            status = replace(status, score=None, mean_return=None)
        elif experiment.run.evaluation.episodes:
            check_best(folder)
        experiment = with_budget(experiment, status, counters, minutes)
        lines += check_runnable(experiment, folder.path, placement)
        check_access_files(folder)
        poisoned = check_replay(folder, experiment.tables()) if status.env_steps else []

        # Nothing is refused from here on.
        aside = SetAside(folder, status.launch + 1)
        if saved and checkpoint != "latest":
            lines += aside.go_back_to(saved)
            status = replace(status, updates=counters.updates)
        if saved and causes:
            Checkpoint(counters, saved.networks, saved.state).write(folder.checkpoint("latest"))
            lines += aside.reset_best(causes)
        lines += mend(folder, poisoned)
        folder.record_event("resume", status, **({"scores_reset": 1} if causes else {}))
        return _commit(experiment, folder, lock, _restarted(status), began - status.seconds, lines)
    except BaseException:
        os.close(lock)
        raise


def _restarted(status: RunStatus) -> RunStatus:
    return replace(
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


def _free_name(stem: str) -> Path:
    return next(path for number in itertools.count(1) if not (path := Path("runs", f"{stem}-{number}")).exists())


def check_unused(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(entry.name != "lock" for entry in path.iterdir())):
        raise InputError(
            f"{path} exists and is not an empty folder. Choose another --out, or `repertory resume {path}`"
        )


def check_runnable(experiment: Experiment, path: Path, placement: Placement = LOCAL) -> list[str]:
    """Refuse what could not run. Returns lines for the log."""
    run = experiment.run
    notices = check_devices(run, placement)
    check_playable(experiment, run.actors.count)
    serves_act(experiment)
    for name, spec in experiment.tables().items():
        spec.check(name)
    if not run.learner.publish_every and all(spec.order != "sweep" for spec in experiment.tables().values()):
        raise InputError("learner.publish_every is 0, which waits for a sweep's end, but replay is not read in sweeps")
    try:
        tomli_w.dumps({"kwargs": run.env.kwargs, **run.env.task_kwargs})
    except TypeError as error:
        raise InputError(f"env.kwargs must be values that TOML can hold: {error}") from None
    return [*notices, *check_message_sizes(experiment), check_room(experiment, path)]


def _commit(
    experiment: Experiment,
    folder: RunFolder,
    lock: int,
    status: RunStatus,
    origin: float,
    lines: list[str],
) -> Launch:
    log_start = folder.learner_log.stat().st_size if folder.learner_log.exists() else 0
    folder.write_status(replace(status, seconds=time.time() - origin), durable=True)
    folder.write_config(experiment.run)
    for line in lines:
        folder.log(line)
    return Launch(experiment, folder, lock, origin, log_start)
