"""What a resume checks in a run's checkpoints, and what it changes there."""

import math
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from learner.checkpoints import Checkpoints, holds, read_latest, settings_buffers
from protocol.errors import InputError
from protocol.experiment import Experiment
from protocol.formats.checkpoint import SET_ASIDE, Checkpoint, Counters
from protocol.formats.run_folder import RunFolder, RunStatus
from protocol.settings import StopSettings
from protocol.transport.access import Access, Keys
from repertory._launch.build import build_experiment
from repertory._launch.changes import changed_settings, overwritten


def read_trained(folder: RunFolder, status: RunStatus) -> Checkpoint | None:
    """`latest`. None only for a run that has learned nothing."""
    latest = read_latest(folder)
    if latest is None and status.updates:
        raise InputError(
            f"{folder.checkpoints} is missing or empty, although the run took {status.updates:,} updates. "
            f"Restore it from a copy, or start again with `repertory train {folder.config}`"
        )
    return latest


def read_kept(folder: RunFolder, which: str) -> Checkpoint:
    step, kept = which.removeprefix("step-"), [str(step) for step in folder.kept_steps()]
    if step not in kept:
        raise InputError(
            f"--checkpoint takes latest or a kept step ({', '.join(kept) or 'there is none'}), not {which!r}. "
            "`best` has no optimizer state: start a new run from it with --init-from"
        )
    return Checkpoint.read(folder.checkpoint(step))


def check_restorable(folder: RunFolder, old: Experiment, new: Experiment, saved: Checkpoint) -> list[str]:
    """Refuse settings that the checkpoint does not fit, or that it would undo. Returns lines for the log."""
    changed, advice = changed_settings(old.run, new.run), f"Start a new run with --init-from {folder.path}"
    if "learner.init_from" in changed and new.run.learner.init_from:
        raise InputError("learner.init_from cannot change on resume, which continues the run's own weights")
    for key, tensors in overwritten(old.run, new, saved.networks).items():
        raise InputError(f"{key} cannot change on resume: the checkpoint holds {tensors[0]}, which it set. {advice}")
    networks = new.networks()
    wanted = {name: buffer.clone() for name, buffer in settings_buffers(networks).items()}
    jobs = new.jobs(networks)
    try:
        Checkpoints(folder, new.run.learner, networks, jobs).restore(saved)
        for name, job in old.jobs(old.networks()).items() if changed and saved.counters.updates else ():
            if name in jobs and (added := jobs[name].state.keys() - job.state.keys()):
                raise InputError(f"the checkpoint has no state for {name}/{min(added)}")
    except InputError as error:
        suspects = [key for key in changed if key.startswith(("algorithm.", "env."))]
        cause = f"the change of {', '.join(suspects)} is refused on resume: " if suspects else ""
        raise InputError(f"{cause}{str(error).rstrip('. ')}. {advice}") from None
    return [
        f"Warning: the value range in config.toml differs from the checkpoint's {name}, which stays"
        for name, buffer in wanted.items()
        if not holds(saved.networks, name, buffer)
    ]


def check_best(folder: RunFolder) -> None:
    """The evaluator reads it, and would end the run."""
    path = folder.checkpoint("best")
    try:
        if path.exists():
            Checkpoint.read(path)
    except InputError as error:
        raise InputError(f"{error}. Delete it and resume: the next evaluation writes a new one") from None


def check_access_files(folder: RunFolder) -> None:
    """The supervisor reads them, to keep the run's keys and ports."""
    try:
        if (folder.path / "keys.json").exists():
            Keys.of(folder.path)
        if (folder.path / "connection.json").exists():
            Access.read(folder.path / "connection.json")
    except InputError as error:
        raise InputError(f"{error}. Delete it and resume. Outside actors then need the new connection.json") from None


def with_budget(experiment: Experiment, status: RunStatus, latest: Counters, minutes: float | None) -> Experiment:
    """More minutes lift the other limits that are reached. Without them, such a limit refuses the resume."""
    stop = experiment.run.stop
    score = -math.inf if latest.score is None else latest.score
    used = {"minutes": status.seconds / 60, "steps": status.env_steps, "updates": latest.updates}
    reached = [name for name, amount in used.items() if 0 < getattr(stop, name) <= amount]
    reached += ["score"] if score >= stop.score else []
    if reached and not minutes:
        raise InputError(f"the run has reached stop.{reached[0]}. Raise that with --set, or give it more --minutes")
    lifted = replace(stop, **{name: getattr(StopSettings(), name) for name in reached})
    return build_experiment(replace(experiment.run, stop=lifted), like=experiment) if reached else experiment


@dataclass(frozen=True)
class SetAside:
    """The folder for checkpoints that resume number `launch` stops using. Its methods return lines for the log."""

    folder: RunFolder
    launch: int

    @property
    def path(self) -> Path:
        return self.folder.checkpoints / f"{SET_ASIDE}{self.launch}"

    def go_back_to(self, kept: Checkpoint) -> list[str]:
        """Later steps go too, or they would outlast the checkpoints that the run is about to keep."""
        step = kept.counters.updates
        self._take(self.folder.checkpoint("latest"))
        for later in self.folder.kept_steps():
            if later > step:
                self._take(self.folder.checkpoint(later))
        kept.write(self.folder.checkpoint("latest"))
        return [f"Going back to step {step:,}. Later checkpoints are in checkpoints/{self.path.name}"]

    def reset_best(self, causes: list[str]) -> list[str]:
        if not self._take(self.folder.checkpoint("best")):
            return []
        return [f"Scores start anew, as {', '.join(causes)} changed. The old best is in checkpoints/{self.path.name}"]

    def _take(self, checkpoint: Path) -> bool:
        if not checkpoint.exists():
            return False
        self.path.mkdir(exist_ok=True)
        checkpoint.rename(self.path / checkpoint.name)
        return True
