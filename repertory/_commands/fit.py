"""`repertory fit`: a new run that trains on an old run's stored replay, with no actors."""

import os
import shutil
import time
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from deploy.fit import FitSupervisor
from deploy.placement import Placement
from learner.fit import Fit
from learner.update import DivergedError
from protocol.errors import InputError, RunError
from protocol.formats.checkpoint import Checkpoint, Counters
from protocol.formats.run_folder import STATUS_FORMAT, RunFolder, RunStatus
from protocol.interfaces.experiment import Experiment
from protocol.messages import WeightsInfo
from repertory._launch.changes import changed_settings, overwritten, rebuild
from repertory._launch.prepare import check_runnable, check_unused, claim, record_launch
from repertory._launch.resume import read_trained
from repertory._launch.stored_replay import check_replay, migrate_replay
from repertory._launch.stored_run import open_run

SERIAL = Placement(serial=True)


def fit(run: Path, epochs: int, out: Path, changes: Mapping[str, Any]) -> None:
    """Train for `epochs` passes over a copy of the replay of `run`, as the new run `out`. `run` is left unchanged."""
    source = RunFolder.open(run)
    out = out.expanduser()
    with ExitStack() as copying, ExitStack() as on_failure:
        copying.callback(os.close, source.lock())
        check_unused(out)
        latest = read_trained(source, source.saved_status())
        old, experiment = rebuild(open_run(run), {"learner.init_from": "", **changes}, latest)
        _check_changes(old, experiment)
        check_runnable(experiment, out, SERIAL)
        if not any(source.replay.glob("**/tables/*/*.segment")):
            raise InputError(f"{run} has no stored replay to learn from")
        check_replay(source, experiment.tables())
        start = _reusable_weights(latest, old, experiment)
        folder, lock = claim(out)
        on_failure.callback(os.close, lock)
        shutil.copytree(source.replay, folder.replay)
        lines = migrate_replay(source, folder.replay)
        launch = record_launch(experiment, folder, lock, RunStatus(STATUS_FORMAT), time.monotonic(), lines)
        on_failure.pop_all()
    try:
        launch.supervise(SERIAL, supervisor=partial(FitSupervisor, Fit(start, epochs)))
    except DivergedError as error:
        raise RunError(str(error)) from None


def _check_changes(old: Experiment, new: Experiment) -> None:
    """Refuse a changed setting that would have no effect on `fit`."""
    if new.run.learner.init_from:
        raise InputError("learner.init_from has no effect on fit, which starts from the run's own latest")
    shape_targets = {f"algorithm.{name}" for algorithm in new.algorithms.values() for name in algorithm.recorded_by}
    for key in changed_settings(old.run, new.run):
        if key in shape_targets:
            raise InputError(f"{key} has no effect on fit, as replay holds finished targets. Change it on resume")


def _reusable_weights(latest: Checkpoint | None, old: Experiment, new: Experiment) -> Checkpoint:
    """The old run's `latest`, without the tensors that would undo a changed setting.

    A network that lacks some of its tensors starts fresh, and so takes the new setting.
    """
    if latest is None:
        return Checkpoint(Counters(WeightsInfo()), {})
    weights = latest.networks
    outdated = {name for names in overwritten(old.run, new, weights).values() for name in names}
    reusable = {name: tensor for name, tensor in weights.items() if name not in outdated}
    return Checkpoint(latest.counters, reusable, latest.state)
