"""What a sweep is to run: the arguments of its command, checked against the sweep that it carries on, if any."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from deploy.placement import Placement
from protocol.errors import InputError
from protocol.experiment import Experiment
from protocol.settings import Settings
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings, settings_by_origin
from repertory._launch.dataset import sized_for_dataset
from repertory._launch.defaults import BUDGETS, read_new_settings, sized_for_speed
from repertory._launch.launch import check_runnable
from repertory._launch.warm_start import with_start_file
from repertory._sweep.base_config import algorithm_settings, config_tree, difference, given_by, rebased
from repertory._sweep.folder import FORMAT, MAX_RUNS, SEEDS, SweepFile, SweepFolder, Trial
from repertory._sweep.secrets import secrets_given
from repertory._sweep.space import Range, Space, Values, Vary, first_values, grid, grid_size, search_space
from repertory._sweep.stored_names import check_stored_names

EVALUATIONS = 10  # in a run of `stop.steps`, unless `evaluation.every` is given
CHOOSE_DEFAULTS = ("algorithm.name", "env.id")  # a trial's other defaults depend on these settings


@dataclass(frozen=True)
class Plan:
    """The arguments of `repertory sweep` that decide what is run. `trials` is None for a grid."""

    source: str | None
    changes: Mapping[str, Any]
    vary: Vary
    given_seeds: int | None
    trials: int | None
    stored: SweepFile | None = None  # the sweep that it carries on
    folder: SweepFolder | None = None  # of that sweep

    @property
    def size(self) -> int:
        """The number of trials."""
        return self.trials or grid_size(self.vary)

    @property
    def seeds(self) -> int:
        """The number of seeds for each trial."""
        return self.given_seeds or (self.stored.seeds if self.stored else SEEDS)

    def carrying_on(self, folder: SweepFolder) -> "Plan":
        """This plan, as the next launch of the sweep in `folder`. Refuses a command that would change its results."""
        stored = folder.read()
        plan = dataclasses.replace(self, stored=stored, folder=folder)
        if stored.search != bool(self.trials):
            found = "--trials" if stored.search else "no --trials"
        elif repr(sorted(stored.vary.items())) != repr(sorted(self.vary.items())):  # as text, so that nan equals nan
            found = "another --vary"
        elif plan.size < len(stored.trials):
            found = f"{len(stored.trials)} trials, and --trials may only grow"
        elif plan.seeds < (begun := folder.seeds_begun(stored.first_seed)):
            found = f"{begun} seeds, and --seeds may only grow"
        else:
            check_stored_names(folder, stored, self.source, self.changes)
            found = difference(stored, self.source, {**self.changes, **first_values(self.vary)})
        if found:
            raise InputError(f"{folder.path} holds a sweep with {found}. Repeat its command, or choose another --out")
        return plan

    def settings(self, values: Mapping[str, Any]) -> Settings:
        """The validated settings of a trial's first seed. No environment is started."""
        settings = self._from_base(self.stored, values) if self.stored else self._from_defaults(values)
        algorithm_settings(settings)
        if not (settings.stop.minutes or settings.stop.steps or settings.stop.updates):
            raise InputError(f"each run of a sweep must end: give --minutes, or --set one of {', '.join(BUDGETS)}")
        return settings

    def trial_settings(self, values: Mapping[str, Any]) -> Settings:
        """`settings`, fitted to the trial's data set as `train` would fit them.

        A trial's own run cannot do that, since it takes all that is in its config for the user's choice.
        """
        settings = self.settings(values)
        if settings.replay.dataset:
            try:
                built = build_experiment(settings)
            except Exception:  # a user's environment may raise anything, which the trial's run then reports
                return settings
            fitted = sized_for_dataset(built, self.source, {**self.changes, **values})[0].run
            settings = replace(fitted, algorithm=settings.algorithm)
        return settings

    def _from_defaults(self, values: Mapping[str, Any]) -> Settings:
        changes = {**self.changes, **values}
        settings, _ = read_new_settings(self.source, changes)
        _, own = settings_by_origin(self.source or {}, changes)
        if not settings.evaluation.every and "evaluation.every" not in own:
            every = settings.stop.steps // EVALUATIONS
            settings = replace(settings, evaluation=replace(settings.evaluation, every=every))
        return settings

    def _from_base(self, stored: SweepFile, values: Mapping[str, Any]) -> Settings:
        base, base_values = self._base_for(stored, values)
        tree = config_tree(base)
        with suppress(InputError):  # today's defaults may contradict a command that suited those of its day
            before, after = (config_tree(self._from_defaults(one)) for one in (base_values, values))
            tree = rebased(tree, before, after)
        return read_settings(tree, {**stored.sizes, **secrets_given(self.source, self.changes), **values})

    def _base_for(self, stored: SweepFile, values: Mapping[str, Any]) -> tuple[Settings, Values]:
        """The stored config to build a trial from, and the varied values that it has.

        That is sweep.toml's, unless the trial has another algorithm or environment, and an earlier trial had the same.
        """

        def alike(others: Values) -> bool:
            return all(others.get(key) == values.get(key) for key in CHOOSE_DEFAULTS)

        first = first_values(self.vary)
        if self.folder and not alike(first):
            for number, trial in enumerate(stored.trials):
                if alike(trial.values) and self.folder.config(number).exists():
                    return read_settings(self.folder.config(number)), trial.values
        return read_settings(stored.base), first

    def space(self) -> Space:
        def accepts(values: Mapping[str, Any]) -> bool:
            try:
                self.settings(first_values(self.vary) | dict(values))
            except InputError:
                return False
            return True

        return search_space(self.vary, accepts)

    def check(self) -> list[Values]:
        """Refuse a plan that holds an invalid setting. Returns the combinations that were checked.

        They are the whole grid, or for a search each choice and each end of a range, beside the lists' first values.
        """
        if self.size * self.seeds > MAX_RUNS:
            raise InputError(
                f"a sweep has at most {MAX_RUNS:,} runs, and this one would have {self.size * self.seeds:,}"
            )
        if self.trials and not self.vary:
            raise InputError("--trials needs something to search: add --vary 'KEY=[LOW, HIGH]'")
        if self.trials:
            options = {key: one[:2] if isinstance(one, Range) else one for key, one in self.space().items()}
            combinations = [
                first_values(self.vary) | {key: value} for key, values in options.items() for value in values
            ]
        else:
            combinations = grid(self.vary)
        for values in combinations:
            self.settings(values)
        return combinations

    def rehearse(self, combinations: list[Values], out: Path, placement: Placement) -> tuple[Experiment, Values]:
        """Build the first of the combinations that can run, or if none can, raise the first one's error.

        Returns its experiment, and the smaller sizes that a new sweep of a general preset gets in a slow environment.
        """
        errors = []
        for values in combinations:
            try:
                built = build_experiment(with_start_file(self.settings(values)))
                sized = built if self.stored else sized_for_speed(built, self.source, {**self.changes, **values})[0]
                fitted = sized if self.stored else sized_for_dataset(sized, self.source, {**self.changes, **values})[0]
                check_runnable(fitted, out, placement)
            except Exception as error:  # a user's environment may raise anything, and that fails only its trial
                errors.append(error)
                continue
            before, after = (settings_by_origin(msgspec.to_builtins(one.run), {})[1] for one in (built, sized))
            return fitted, {key: value for key, value in after.items() if value != before[key]}
        raise errors[0]

    def new_file(self, sizes: Values) -> SweepFile:
        trials = [] if self.trials else [Trial(values) for values in grid(self.vary)]
        first = first_values(self.vary)
        base = config_tree(self.settings(first), masked=True)
        given = given_by(self.source, {**self.changes, **first})
        return SweepFile(FORMAT, bool(self.trials), self.vary, base, sizes, trials, self.seeds, given)
