"""Runs a sweep: it keeps `jobs` runs going until every trial has ended, and then confirms a search's leaders."""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from deploy.placement import Placement
from deploy.signals import stop_requests
from protocol.errors import RunError
from protocol.formats import files
from protocol.settings import Settings
from repertory._launch.config import read_settings
from repertory._launch.memory import replay_bytes
from repertory._launch.trust import trusts_everything
from repertory._sweep.capacity import gpu_variables, runs_at_once
from repertory._sweep.child import CLOSING_SECONDS, Child, secret_variables
from repertory._sweep.folder import SweepFile, SweepFolder, Trial
from repertory._sweep.outcome import (
    LEADERS,
    Outcome,
    Verdict,
    choose_leaders,
    describe_values,
    judge,
    scores_by_tenth,
    status_of,
)
from repertory._sweep.plan import Plan
from repertory._sweep.progress import SweepProgress
from repertory._sweep.results import write_best, write_summary
from repertory._sweep.search import Search

POLL_SECONDS = 0.25
LAST_TENTH = 9  # of its budget. A run that has reached it is left to finish
MAX_ERROR = 400  # characters of each trial's error, so that sweep.toml stays within its size limit


def run_sweep(
    plan: Plan, out: Path, placement: Placement, jobs: int | None, report: Callable[[list[Path]], Path]
) -> None:
    """Start the sweep in `out`, or carry it on. Raises RunError if it was stopped, or no trial has a score.

    `report` writes report.html for the runs in some folders.
    """
    folder = SweepFolder(out)
    if folder.file.exists():
        plan = plan.carrying_on(folder)
    combinations = plan.check()
    experiment, sizes = plan.rehearse(combinations, out, placement)
    replay = sum(map(replay_bytes, experiment.algorithms.values()))
    jobs = jobs or runs_at_once([plan.settings(sizes | values) for values in combinations], replay, placement)
    with ExitStack() as stack:
        stack.callback(os.close, folder.claim())
        if not folder.file.exists():
            folder.write(plan.new_file(sizes))
        plan = plan.carrying_on(folder)  # another launch may have changed the folder before this one locked it
        # Every run inherits this lock, so no run starts while one of an earlier launch lives.
        if files.is_locked(out / "runs.lock"):
            print("Waiting for the runs of the interrupted sweep to save and end", flush=True)
        runs_lock = files.lock(out / "runs.lock", "runs of an interrupted sweep", CLOSING_SECONDS + 10)
        stack.callback(os.close, runs_lock)
        sweep = Sweep(plan, folder, placement, runs_lock)
        stopped = sweep.run(jobs)
        outcomes, verdict = sweep.write_results()
        if stopped:
            raise RunError("the sweep was stopped. The same command carries it on")
        if any(one.own.so_far for one in outcomes):
            report([out])
        if verdict.best is None:
            errors = [one.error for one in outcomes if one.error] or ["no episode ended"]
            raise RunError(f"no trial of the sweep finished all of its seeds with a score: {errors[0]}")
    if failed := sum(one.state == "failed" for one in outcomes):
        print(f"Warning: {failed} of {len(outcomes)} trials failed. The same command tries them again")
    print(*verdict.lines(), sep="\n")
    print(*(out / name for name in ("summary.csv", "report.html", "best.toml")), sep="\n")


@dataclass
class _OpenTrial:
    """A trial that has runs waiting or under way."""

    settings: Settings
    seeds: list[int]  # those still to start
    children: dict[int, tuple[Child, int]]  # by seed, each with its slot among the runs under way


class Sweep:
    """One launch of a sweep. All that it needs to carry on is in sweep.toml and in the runs' own folders."""

    def __init__(self, plan: Plan, folder: SweepFolder, placement: Placement, lock: int) -> None:
        assert plan.stored is not None
        stored = plan.stored
        stored.seeds = plan.seeds
        self._plan = plan
        self._folder = folder
        self._stored: SweepFile = stored
        self._placement = placement
        self._lock = lock
        # With the same seed, a sweep that carries on would draw its first trials again.
        self._search = Search(plan.space(), stored.first_seed + len(stored.trials)) if plan.trials else None
        self._seeds = stored.trial_seeds  # of the stage under way
        self._unopened: Iterator[int] = iter(())
        self._open: dict[int, _OpenTrial] = {}
        self._outcomes: dict[int, Outcome] = {}  # kept, as reading all runs whenever a trial ends would be slow
        leaders = max(len(stored.leaders), min(LEADERS, plan.size)) if stored.search else 0
        self._confirmation_runs = leaders * len(stored.confirmation_seeds)  # as far as can be told yet
        self._progress = SweepProgress(plan.size * plan.seeds + self._confirmation_runs)

    def run(self, jobs: int) -> bool:
        """Returns whether a signal stopped the sweep."""
        for trial in self._stored.trials:
            trial.error = ""  # it is tried again
        self._plan.write_configs(range(len(self._stored.trials)))
        (self._folder.path / "logs").mkdir(exist_ok=True)
        runs = self._progress.runs
        with stop_requests() as stopping, self._progress:
            self._progress.say(f"Sweep in {self._folder.path}: {runs:,} runs, {min(jobs, runs)} at a time")
            if self._stored.given is None:
                self._progress.say(f"Settings that this command does not give stay as {self._folder.file} has them")
            self._run_trials(range(self._plan.size), jobs, stopping)
            if self._stored.search and not stopping:
                self._begin_confirmation()
                self._run_trials(self._stored.leaders, jobs, stopping)
            return bool(stopping)

    def _run_trials(self, numbers: Iterable[int], jobs: int, stopping: list[str]) -> None:
        self._unopened = iter(numbers)
        while True:
            while not stopping and len(self._slots()) < jobs and self._start_next():
                pass
            if not self._slots():
                return
            time.sleep(POLL_SECONDS)
            for number in list(self._open):
                self._poll(number, bool(stopping))

    def _begin_confirmation(self) -> None:
        """End the search, and record its leaders. Those of an earlier launch stay, so no luckier trial ousts them."""
        stored = self._stored
        stored.leaders = sorted({*stored.leaders, *choose_leaders(self._all_outcomes())})
        self._folder.write(stored)
        self._search = None
        self._seeds = stored.confirmation_seeds
        self._outcomes.clear()
        self._progress.add(len(stored.leaders) * len(self._seeds) - self._confirmation_runs)
        if stored.leaders:
            numbers = ", ".join(map(str, stored.leaders))
            self._progress.say(f"Confirming the leading trials on {len(self._seeds)} new seeds: {numbers}")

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
            self._plan.write_configs([number])
        if not self._folder.config(number).exists():  # its values are invalid
            self._progress.skip(len(self._seeds))
            self._end_trial(number)
            return
        settings = read_settings(self._folder.config(number))
        statuses = {seed: status_of(self._folder.run(number, seed)) for seed in self._seeds}
        waiting = [seed for seed, status in statuses.items() if not (status and status.state == "finished")]
        self._open[number] = _OpenTrial(settings, [] if trials[number].pruned else waiting, {})
        self._progress.skip(len(self._seeds) - len(self._open[number].seeds))
        self._poll(number, stopping=False)

    def _start_run(self, number: int, trial: _OpenTrial, seed: int) -> None:
        run = self._folder.run(number, seed)
        values = self._stored.trials[number].values
        config = self._folder.config(number).absolute()
        arguments = ["train", str(config), f"--seed={seed}", f"--out={run.path}", "--resume"]
        if trusts_everything():
            arguments.append("--trust")
        if self._placement.serial:
            arguments.append("--serial")
        if self._placement.cluster:
            arguments.append(f"--address={self._placement.cluster}")
        slot = next(slot for slot in itertools.count() if slot not in self._slots())
        variables = gpu_variables(trial.settings, slot, self._placement) | secret_variables(self._plan.secrets(values))
        verb = "Resuming" if run.config.exists() else "Starting"
        self._progress.say(f"{verb} {run.path.name}{describe_values(values)}")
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
                self._stored.trials[number].error = error[:MAX_ERROR]
                self._folder.write(self._stored)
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
        can_be_pruned = first in trial.children and max(scores, default=0) < LAST_TENTH and not stored.pruned
        if can_be_pruned and search.is_poor(number):
            stored.pruned = True
            self._folder.write(self._stored)
            self._progress.skip(len(trial.seeds))
            trial.seeds.clear()

    def _end_trial(self, number: int) -> None:
        self._open.pop(number, None)
        outcome = self._outcomes[number] = Outcome.read(self._folder, self._stored, number)
        if self._search:
            score = outcome.own.score
            self._search.end(number, score.value if score else None, outcome.state == "pruned")
        self._progress.say(f"Ended {outcome}")
        self.write_results()

    def _all_outcomes(self) -> list[Outcome]:
        numbers = range(len(self._stored.trials))
        for number in numbers:
            if number in self._open or number not in self._outcomes:
                self._outcomes[number] = Outcome.read(self._folder, self._stored, number)
        return [self._outcomes[number] for number in numbers]

    def write_results(self) -> tuple[list[Outcome], Verdict]:
        """Write summary.csv and best.toml as they stand. Returns what they were written from."""
        outcomes = self._all_outcomes()
        verdict = judge(outcomes, self._stored.search)
        write_summary(self._folder, self._stored, outcomes)
        write_best(self._folder, verdict)
        return outcomes, verdict
