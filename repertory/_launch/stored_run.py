"""Opens a run folder of any released format, as one of today's. Nothing here changes the folder."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from protocol.formats import migration
from protocol.formats.run_folder import RunFolder, config_text
from protocol.secrets import masked_key, with_secrets
from protocol.settings import Settings
from repertory._launch.config import Tree, read_config, settings_of, without_toml_spellings

if TYPE_CHECKING:  # a run's settings can be read without torch
    from protocol.formats.checkpoint import Checkpoint
    from protocol.interfaces.experiment import Experiment


@dataclass(frozen=True)
class StoredRun:
    """A run's folder, and its config.toml, which is complete: none of today's defaults applies to it."""

    folder: RunFolder
    config: Tree

    def settings(self, changes: Mapping[str, Any] | None = None) -> Settings:
        """The settings in config.toml, with `changes` overriding them by dotted key."""
        return settings_of(str(self.folder.config), self.config, changes or {})

    def with_secrets_of(self, changes: Mapping[str, Any]) -> "StoredRun":
        """The run with the secrets that `changes` give, where its config has only their masks, as a mirror's does."""
        if not masked_key(self.config):
            return self
        given = without_toml_spellings(tomllib.loads(config_text(self.settings(changes))), "the settings")
        return replace(self, config=with_secrets(self.config, given))

    def trained_under(self, checkpoint: "Checkpoint | None") -> Settings:
        """The settings that the checkpoint holds, which differ from config.toml if that was edited since."""
        trained = settings_in(checkpoint)
        if trained is None:
            return self.settings()
        return settings_of(str(self.folder.checkpoints), with_secrets(trained, self.config), {})

    def restorable(self, checkpoint: "Checkpoint", experiment: "Experiment") -> "Checkpoint":
        """The checkpoint as a learner of the run's `experiment` restores it."""
        import torch

        from learner.job_modules import parameter_names
        from protocol.formats.checkpoint import FORMAT

        if checkpoint.format == FORMAT:
            return checkpoint
        networks = experiment.networks()
        jobs = experiment.jobs(networks)
        state = migration.job_state_to_2(
            checkpoint.state,
            parameter_names(networks, jobs),
            list(jobs),
            checkpoint.counters.updates,
            self.folder.saved_status().seconds,
            lambda value: torch.tensor(value, dtype=torch.float64),
        )
        return replace(checkpoint, state=state, format=FORMAT)


def open_run(path: str | Path) -> StoredRun:
    """Raises InputError if `path` is no run folder, or its config cannot be read."""
    folder = RunFolder.open(path)
    return StoredRun(folder, read_config(folder.config, stored=True))


def settings_in(checkpoint: "Checkpoint | None") -> Tree | None:
    """The config that a checkpoint holds, with its secrets masked, or None if it holds none."""
    if checkpoint is None or not checkpoint.settings:
        return None
    return without_toml_spellings(tomllib.loads(checkpoint.settings), "the checkpoint's settings")
