"""What a sweep is to run, and sweep.toml, which lets the same command carry it on."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import tomli_w
from msgspec import Struct
from msgspec.structs import replace

from deploy.placement import Placement
from protocol.errors import InputError
from protocol.experiment import Experiment
from protocol.formats import files
from protocol.formats.run_folder import config_text
from protocol.settings import Settings
from repertory._launch.build import build_experiment
from repertory._launch.config import convert, read_toml, settings_by_origin
from repertory._launch.defaults import BUDGETS, read_new_settings, sized_for_speed
from repertory._launch.launch import check_runnable
from repertory._launch.plugins import find_algorithm
from repertory._launch.warm_start import with_start_file
from repertory._sweep.space import Range, Space, Values, Vary, first_values, grid, grid_size, search_space

FORMAT = 1
MAX_RUNS = 1000
EVALUATIONS = 10  # in a run of `stop.steps`, unless `evaluation.every` is given


class Trial(Struct):
    """One combination of the varied settings. It has a run for each seed."""

    values: Values
    pruned: bool = False  # it was stopped early, for scoring poorly


class SweepFile(Struct, forbid_unknown_fields=True):
    """The contents of sweep.toml."""

    format: int
    search: bool  # the trials come from `--trials`, and not from a grid
    vary: Vary
    base: dict[str, Any]  # the config of the lists' first values, by which a changed command is recognised
    sizes: Values = {}  # what `sized_for_speed` chose. It is timed once, so that all runs get the same
    trials: list[Trial] = []


@dataclass(frozen=True)
class Plan:
    """The arguments of `repertory sweep` that decide what is run. `trials` is None for a grid."""

    source: str | None
    changes: Mapping[str, Any]
    vary: Vary
    seeds: int
    trials: int | None

    @property
    def size(self) -> int:
        """The number of trials."""
        return self.trials or grid_size(self.vary)

    def settings(self, values: Mapping[str, Any]) -> Settings:
        """The validated settings of a trial's first seed. No environment is started."""
        changes = {**self.changes, **values}
        settings, _ = read_new_settings(self.source, changes)
        given = dict(settings.algorithm)
        convert(given, find_algorithm(str(given.pop("name", "dqn"))).settings_type, "algorithm")
        if not (settings.stop.minutes or settings.stop.steps or settings.stop.updates):
            raise InputError(f"each run of a sweep must end: give --minutes, or --set one of {', '.join(BUDGETS)}")
        _, own = settings_by_origin(self.source or {}, changes)
        if not settings.evaluation.every and "evaluation.every" not in own:
            every = settings.stop.steps // EVALUATIONS
            settings = replace(settings, evaluation=replace(settings.evaluation, every=every))
        return settings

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

        Returns its experiment, and the smaller sizes that a general preset gets in a slow environment.
        """
        errors = []
        for values in combinations:
            try:
                built = build_experiment(with_start_file(self.settings(values)))
                sized, _ = sized_for_speed(built, self.source, {**self.changes, **values})
                check_runnable(sized, out, placement)
            except Exception as error:  # a user's environment may raise anything, and that fails only its trial
                errors.append(error)
                continue
            before, after = (settings_by_origin(msgspec.to_builtins(one.run), {})[1] for one in (built, sized))
            return sized, {key: value for key, value in after.items() if value != before[key]}
        raise errors[0]

    def new_file(self, sizes: Values) -> SweepFile:
        trials = [] if self.trials else [Trial(values) for values in grid(self.vary)]
        base = tomllib.loads(config_text(self.settings(first_values(self.vary))))
        return SweepFile(FORMAT, bool(self.trials), self.vary, base, sizes, trials)


def open_sweep(path: Path, new: SweepFile) -> tuple[SweepFile, int]:
    """Create and lock a sweep's folder, or lock one that `new`'s command made. Returns its file and the lock."""
    stored = path / "sweep.toml"
    leftovers = {"lock", ".sweep.toml.partial"}
    empty = not path.exists() or (path.is_dir() and {one.name for one in path.iterdir()} <= leftovers)
    if not (empty or stored.exists()):
        raise InputError(f"{path} exists, and is neither a sweep nor an empty folder. Choose another --out")
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {path}: {error.strerror}") from None
    lock = files.lock(path / "lock", "a live sweep")
    try:
        if not stored.exists():
            write_sweep(path, new)
        old = convert(read_toml(stored), SweepFile, str(stored))
        if difference := _difference(old, new):
            raise InputError(f"{path} holds a sweep with {difference}. Repeat its command, or choose another --out")
    except BaseException:
        os.close(lock)
        raise
    return old, lock


def _difference(old: SweepFile, new: SweepFile) -> str:
    if old.search != new.search:
        return "--trials" if old.search else "no --trials"
    if repr(sorted(old.vary.items())) != repr(sorted(new.vary.items())):  # as text, so that nan equals nan
        return "another --vary"
    before, after = (settings_by_origin(one.base, {})[1] for one in (old, new))
    # A setting that only `new` has may be one that a later version of Repertory added, unless it is the algorithm's.
    keys = [*before, *(key for key in after if key.startswith("algorithm."))]
    return next((f"another {key}" for key in keys if repr(before.get(key)) != repr(after.get(key))), "")


def write_sweep(path: Path, contents: SweepFile) -> None:
    files.write_atomically(path / "sweep.toml", tomli_w.dumps(msgspec.to_builtins(contents)).encode())
