"""Runs a sweep: it keeps `jobs` runs going until every trial has ended."""

import itertools
import os
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from deploy.placement import Placement
from deploy.signals import stop_requests
from protocol.errors import InputError, RunError
from protocol.formats import files
from protocol.formats.run_folder import config_text
from protocol.settings import Settings
from repertory._launch.memory import replay_bytes
from repertory._sweep.capacity import gpu_variables, runs_at_once
from repertory._sweep.child import CLOSING_SECONDS, Child
from repertory._sweep.plan import Plan, SweepFile, Trial, open_sweep, write_sweep
from repertory._sweep.progress import SweepProgress
from repertory._sweep.results import (
    Outcome,
    SweepFolder,
    best_of,
    describe_values,
    scores_by_tenth,
    status_of,
    write_results,
)
from repertory._sweep.search import Search
from repertory._sweep.space import first_values
from repertory._views.report import write_report

POLL_SECONDS = 0.25
LAST_TENTH = 9  # of its budget. A run that has reached it is left to finish


def run_sweep(plan: Plan, out: Path, placement: Placement, jobs: int | None) -> None:
    """Start the sweep in `out`, or carry it on. Raises RunError if it was stopped, or no run finished."""
    combinations = plan.check()
    experiment, sizes = plan.rehearse(combinations, out, placement)
    replay = sum(map(replay_bytes, experiment.algorithms.values()))
    jobs = jobs or runs_at_once([plan.settings(sizes | values) for values in combinations], replay, placement)
    with ExitStack() as stack:
        stored, lock = open_sweep(out, plan.new_file(sizes))
        stack.callback(os.close, lock)
        # Every run inherits this lock, so no run starts while one of an earlier launch lives.
        if files.is_locked(out / "runs.lock"):
            print("Waiting for the runs of the interrupted sweep to save and end", flush=True)
        runs_lock = files.lock(out / "runs.lock", "runs of an interrupted sweep", CLOSING_SECONDS + 10)
        stack.callback(os.close, runs_lock)
        sweep = Sweep(plan, SweepFolder(out), stored, placement, runs_lock)
        stopped = sweep.run(jobs)
        outcomes = sweep.write_results()
        if stopped:
            raise RunError("the sweep was stopped. The same command carries it on")
        best = best_of(outcomes)
        if best is None:
            errors = [one.error for one in outcomes if one.error] or ["no episode ended"]
            raise RunError(f"no run of the sweep finished with a score: {errors[0]}")
        write_report([out])
    if failed := sum(one.state == "failed" for one in outcomes):
        print(f"Warning: {failed} of {len(outcomes)} trials failed. The same command tries them again")
    print(f"Best is {best}")
    print(*(out / name for name in ("summary.csv", "report.html", "best.toml")), sep="\n")


@dataclass
class _OpenTrial:
    """A trial that has runs waiting or under way."""

    settings: Settings
    seeds: list[int]  # those still to start
    children: dict[int, tuple[Child, int]]  # by seed, each with its slot among the runs under way


class Sweep:
    """One launch of a sweep. All that it needs to carry on is in sweep.toml and in the runs' own folders."""

    def __init__(self, plan: Plan, folder: SweepFolder, stored: SweepFile, placement: Placement, lock: int) -> None:
        self._plan = plan
        self._folder = folder
        self._stored = stored
        self._placement = placement
        self._lock = lock
        first_seed = plan.settings(first_values(plan.vary)).seed
        self._seeds = range(first_seed, first_seed + plan.seeds)
        self._size = max(plan.size, len(stored.trials))
        # With the same seed, a sweep that carries on would draw its first trials again.
        self._search = Search(plan.space(), first_seed + len(stored.trials)) if plan.trials else None
        self._unopened = iter(range(self._size))
        self._open: dict[int, _OpenTrial] = {}
        self._outcomes: dict[int, Outcome] = {}  # of the trials that have ended
        self._errors: dict[int, str] = {}
        self._progress = SweepProgress(self._size * plan.seeds)

    def run(self, jobs: int) -> bool:
        """Returns whether a signal stopped the sweep."""
        runs = self._size * len(self._seeds)
        for name in ("configs", "logs"):
            (self._folder.path / name).mkdir(exist_ok=True)
        with stop_requests() as stopping, self._progress:
            self._progress.say(f"Sweep in {self._folder.path}: {runs:,} runs, {min(jobs, runs)} at a time")
            while True:
                while not stopping and len(self._slots()) < jobs and self._start_next():
                    pass
                if not self._slots():
                    return bool(stopping)
                time.sleep(POLL_SECONDS)
                for number in list(self._open):
                    self._poll(number, bool(stopping))

    def _slots(self) -> set[int]:
        return {slot for trial in self._open.values() for _, slot in trial.children.values()}

    def _start_next(self) -> bool:
        """Start a waiting run, or else open the next trial. Returns False if neither is left."""
        for number, trial in self._open.items():
            if trial.seeds:
                self._start_run(number, trial, trial.seeds.pop(0))
                return True
        number = next(self._unopened, -1)
        if number >= 0:
            self._open_trial(number)
        return number >= 0

    def _open_trial(self, number: int) -> None:
        trials = self._stored.trials
        if self._search and number < len(trials):
            self._search.adopt(number, trials[number].values)
        elif self._search:
            trials.append(Trial(self._search.propose(number)))
            write_sweep(self._folder.path, self._stored)
        try:
            settings = self._plan.settings(self._stored.sizes | trials[number].values)
        except InputError as error:  # values from two ranges may contradict each other
            self._errors[number] = str(error)
            self._progress.skip(len(self._seeds))
            self._end_trial(number)
            return
        files.write_atomically(self._folder.config(number), config_text(settings).encode())
        statuses = {seed: status_of(self._folder.run(number, seed)) for seed in self._seeds}
        waiting = [seed for seed, status in statuses.items() if not (status and status.state == "finished")]
        self._open[number] = _OpenTrial(settings, [] if trials[number].pruned else waiting, {})
        self._progress.skip(len(self._seeds) - len(self._open[number].seeds))
        self._poll(number, stopping=False)

    def _start_run(self, number: int, trial: _OpenTrial, seed: int) -> None:
        run = self._folder.run(number, seed)
        arguments = [
            "train",
            str(self._folder.config(number).absolute()),
            f"--seed={seed}",
            f"--out={run.path}",
            "--resume",
        ]
        if self._placement.serial:
            arguments.append("--serial")
        if self._placement.cluster:
            arguments.append(f"--address={self._placement.cluster}")
        slot = next(slot for slot in itertools.count() if slot not in self._slots())
        variables = gpu_variables(trial.settings, slot, self._placement)
        verb = "Resuming" if run.config.exists() else "Starting"
        self._progress.say(f"{verb} {run.path.name}{describe_values(self._stored.trials[number].values)}")
        trial.children[seed] = (Child(arguments, self._folder.log(number, seed), self._lock, variables), slot)

    def _poll(self, number: int, stopping: bool) -> None:
        """Note the trial's runs that have ended, stop the others if they are not wanted, and end it after its last."""
        trial = self._open[number]
        for seed, (child, _) in list(trial.children.items()):
            run = self._folder.run(number, seed)
            if not child.ended:
                self._progress.show(run.path.name, status_of(run))
                continue
            del trial.children[seed]
            error = "" if stopping or self._stored.trials[number].pruned else child.error()
            if error:
                self._errors[number] = error
            self._progress.end(run.path.name, status_of(run), error)
        if self._search:
            self._prune_if_poor(self._search, number, trial)
        if stopping or self._stored.trials[number].pruned:
            for child, _ in trial.children.values():
                child.stop()
        if not (trial.children or trial.seeds):
            self._end_trial(number)

    def _prune_if_poor(self, search: Search, number: int, trial: _OpenTrial) -> None:
        """A trial is judged by its first seed, while that runs, so that a poor one need not start the others."""
        first = self._seeds[0]
        scores = scores_by_tenth(self._folder.run(number, first), trial.settings.stop)
        search.report(number, scores)
        stored = self._stored.trials[number]
        if (
            first in trial.children
            and max(scores, default=0) < LAST_TENTH
            and not stored.pruned
            and search.is_poor(number)
        ):
            stored.pruned = True
            write_sweep(self._folder.path, self._stored)
            self._progress.skip(len(trial.seeds))
            trial.seeds.clear()

    def _end_trial(self, number: int) -> None:
        self._open.pop(number, None)
        outcome = self._outcomes[number] = self._outcome(number)
        if self._search:
            self._search.end(number, outcome.score.value if outcome.score else None, outcome.state == "pruned")
        self._progress.say(f"Ended {outcome}")
        self.write_results()

    def _outcome(self, number: int) -> Outcome:
        statuses = [status_of(self._folder.run(number, seed)) for seed in self._seeds]
        return Outcome.of(number, self._stored.trials[number], statuses, self._errors.get(number, ""))

    def write_results(self) -> list[Outcome]:
        """Write summary.csv and best.toml as they stand. Returns each trial's outcome."""
        outcomes = [self._outcomes.get(number) or self._outcome(number) for number in range(len(self._stored.trials))]
        write_results(self._folder, list(self._plan.vary), outcomes)
        return outcomes
