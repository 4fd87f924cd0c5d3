"""Chooses between a new run and a resume, so that a scheduler can repeat `train --resume` until the run is done."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from deploy.placement import Placement
from protocol.errors import InputError
from protocol.formats.run_folder import RunFolder
from protocol.settings import Settings
from repertory._launch.config import settings_by_origin
from repertory._launch.defaults import Source, read_new_settings
from repertory._launch.mirroring import NO_FLAGS, MirrorFlags, pair
from repertory._launch.prepare import clear_killed_launch, prepare_new
from repertory._launch.resume import FinishedError, prepare_resume
from repertory._launch.stored_run import open_run
from repertory._launch.supervisor_process import Launch
from repertory._launch.trust import trusting

# The starts of the keys that say where and for how long a run trains, and may differ for one that has finished.
HOW_IT_RUNS = ("actors.count", "actors.auto_max", "actors.device", "learner.device", "patience", "trackers", "stop.")


def prepare_train(
    source: Source | None,
    changes: Mapping[str, Any],
    out: str | Path | None,
    began: float,
    placement: Placement,
    resume: bool,
    trust: bool,
    mirror: MirrorFlags = NO_FLAGS,
) -> Launch | None:
    """Prepare a new run in `out`, or with `resume` the next launch of one that is there: None if that has finished.

    The arguments are those of `prepare_new`. A run that continues takes the settings that the user gave, in `changes`
    or in a config file. It keeps its own values for the rest, so a preset that has changed since does not affect it.
    """
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the run to start or continue")
    with trusting(trust):
        pairing = pair(out, mirror, resume)
    if out is None or not resume:
        launch: Launch | None = prepare_new(source, changes, out, began, placement)
    else:
        launch = _start_or_continue(source, changes, out, began, placement, trust)
        if pairing and not launch:
            pairing.complete(RunFolder(Path(out).expanduser().absolute()))
    return pairing.attach(launch) if pairing and launch else launch


def _start_or_continue(
    source: Source | None, changes: Mapping[str, Any], out: str | Path, began: float, placement: Placement, trust: bool
) -> Launch | None:
    folder = RunFolder(Path(out).expanduser())
    if not folder.config.exists():
        clear_killed_launch(folder)
        return prepare_new(source, changes, out, began, placement)

    preset, given = settings_by_origin({} if source is None else source, changes)
    given.pop("learner.init_from", None)  # the first launch has used it
    settings = open_run(folder.path).settings()
    stored = _subject(settings)
    unchanged = {"learner.init_from": "", "seed": given.get("seed", settings.seed)}
    if "algorithm.name" not in preset | given:  # the first launch has chosen it
        unchanged["algorithm.name"] = settings.algorithm["name"]
    wanted = _subject(read_new_settings(source, {**changes, **unchanged})[0])
    if stored != wanted:
        raise InputError(f"{out} holds a run of {stored}, and this command trains {wanted}. Choose another --out")
    try:
        with trusting(trust, given):
            return prepare_resume(out, given, None, began, placement, until_finished=True)
    except FinishedError as finished:
        if changed := [key for key in finished.changed if not key.startswith(HOW_IT_RUNS)]:
            raise InputError(
                f"{out} has finished, and with another {', '.join(changed)} than this command gives. Choose another "
                "--out, or raise its budget to train on"
            ) from None
        print(f"{out} has finished: {folder.status().reason}", flush=True)
        return None


def _subject(run: Settings) -> str:
    """What a run trains, such as "dqn on CartPole-v1 with seed 0"."""
    return f"{run.algorithm['name']} on {', '.join(task.name for task in run.env.each())} with seed {run.seed}"
