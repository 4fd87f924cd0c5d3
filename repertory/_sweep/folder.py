"""A sweep's folder: where its runs are, and sweep.toml, which lets the same command carry it on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import tomli_w
from msgspec import Struct

from protocol.errors import InputError, check_format
from protocol.formats import files
from protocol.formats.run_folder import TOML_TIMES, RunFolder
from repertory._launch.config import convert, read_toml
from repertory._sweep.space import Values, Vary

FORMAT = 1
SEEDS = 3  # for each trial by default, and the fewest that confirm a leader
MAX_RUNS = 1000


class Trial(Struct, omit_defaults=True):
    """One combination of the varied settings. It has a run for each seed."""

    values: Values
    pruned: bool = False  # it was stopped early, for scoring poorly
    error: str = ""  # why one of its runs failed in the latest launch
    checksum: int | None = None  # the CRC-32 of its file in configs/, by which an edit is noticed


class Given(Struct):
    """What the user's command named. All else in the base config came from the defaults of that day."""

    preset: str  # empty if it named none
    keys: list[str]  # dotted


class SweepFile(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The contents of sweep.toml. One that release 0.1 wrote has no `seeds`, `given` or `leaders`."""

    format: int
    search: bool  # the trials come from `--trials`, and not from a grid
    vary: Vary
    base: dict[str, Any]  # the config of the lists' first values, from which each trial's is built
    sizes: Values = {}  # what `suited_to_environment` chose. It is timed once, so that all runs get the same
    trials: list[Trial] = []
    seeds: int = 0  # for each trial
    given: Given | None = None
    leaders: list[int] = []  # the trials of a search that are run again on new seeds

    @property
    def first_seed(self) -> int:
        return int(self.base.get("seed", 0))

    @property
    def trial_seeds(self) -> range:
        return range(self.first_seed, self.first_seed + self.seeds)

    @property
    def confirmation_seeds(self) -> range:
        """They start beyond any that a trial could reach, so they stay new when `--seeds` grows."""
        first = self.first_seed + MAX_RUNS
        return range(first, first + max(self.seeds, SEEDS))


@dataclass(frozen=True)
class SweepFolder:
    path: Path

    @property
    def file(self) -> Path:
        return self.path / "sweep.toml"

    def config(self, number: int) -> Path:
        return self.path / "configs" / f"trial-{number}.toml"

    def run(self, number: int, seed: int) -> RunFolder:
        return RunFolder(self.path / f"trial-{number}-seed-{seed}")

    def log(self, number: int, seed: int) -> Path:
        return self.path / "logs" / f"trial-{number}-seed-{seed}.log"

    def claim(self) -> int:
        """Create the folder unless it holds a sweep, and lock it. Returns the lock's file descriptor."""
        path = self.path
        leftovers = {"lock", ".sweep.toml.partial"}
        empty = not path.exists() or (path.is_dir() and {one.name for one in path.iterdir()} <= leftovers)
        if not (empty or self.file.exists()):
            raise InputError(f"{path} exists, and is neither a sweep nor an empty folder. Choose another --out")
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot create {path}: {error.strerror}") from None
        return files.lock(path / "lock", "a live sweep")

    def read(self) -> SweepFile:
        stored = convert(read_toml(self.file), SweepFile, str(self.file))
        check_format(self.file, stored.format, FORMAT)
        stored.seeds = stored.seeds or max(1, self.seeds_begun(stored.first_seed))
        return stored

    def write(self, stored: SweepFile) -> None:
        tree = msgspec.to_builtins(stored, builtin_types=TOML_TIMES)
        files.write_atomically(self.file, tomli_w.dumps(tree).encode())

    def seeds_begun(self, first_seed: int) -> int:
        """The fewest seeds for each trial that include all of the trials' run folders."""
        endings = (path.name.rpartition("-")[2] for path in self.path.glob("trial-*-seed-*"))
        counts = [int(ending) - first_seed + 1 for ending in endings if ending.isdecimal()]
        return max((count for count in counts if count <= MAX_RUNS), default=0)
