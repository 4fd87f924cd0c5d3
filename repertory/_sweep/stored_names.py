"""Checks what a sweep's folder names before the sweep is carried on, as for a run's folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from protocol.errors import InputError
from protocol.secrets import leaves
from repertory._launch.config import Tree, read_without_defaults, settings_by_origin
from repertory._launch.trust import check_trusted, trusting, trusts_everything
from repertory._sweep.folder import SweepFile, SweepFolder
from repertory._sweep.secrets import secrets_given


def check_stored_names(folder: SweepFolder, stored: SweepFile, source: str | None, changes: Mapping[str, Any]) -> None:
    """Refuse files that name code which the command does not. `stored.vary` must be the command's."""
    varied = [value for _, value in leaves(stored.vary)]
    for key, value in leaves([stored.sizes, *(trial.values for trial in stored.trials)]):
        if not (isinstance(value, int | float) or value in varied):
            raise InputError(f"{folder.file} was edited: it has a value of {key} that --vary does not list")
    secrets = secrets_given(source, changes)
    configs: list[Path | Tree] = [stored.base]
    configs += [path for path in map(folder.config, range(len(stored.trials))) if path.exists()]
    with trusting(trusts_everything(), settings_by_origin(source or {}, changes), stored.vary):
        check_trusted(folder.path, [read_without_defaults(one, secrets) for one in configs])
