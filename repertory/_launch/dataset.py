"""The part of a launch that concerns `replay.dataset`. Only a run that has one imports Minari."""

from collections.abc import Mapping
from typing import Any

from protocol.errors import InputError
from protocol.experiment import Experiment
from protocol.formats.run_folder import RunFolder
from repertory._launch.build import build_experiment
from repertory._launch.config import settings_by_origin
from repertory._launch.defaults import Source, with_values


def sized_for_dataset(
    experiment: Experiment, source: Source | None, changes: Mapping[str, Any]
) -> tuple[Experiment, list[str]]:
    """Check a new run's data set, and fit the replay settings and the budget to it. Also returns lines for the log."""
    if not experiment.run.replay.dataset:
        if any(algorithm.imitates for algorithm in experiment.algorithms.values()):
            raise InputError(f"{experiment.run.algorithm['name']} learns from a data set. Name one with --dataset")
        return experiment, []
    from repertory._datasets.fill import check_dataset

    values, lines = check_dataset(experiment, given=settings_by_origin(source or {}, changes)[1])
    return build_experiment(with_values(experiment.run, values), like=experiment), lines


def fill_once(experiment: Experiment, folder: RunFolder) -> None:
    """Fill replay from the run's data set, unless an earlier launch has."""
    if experiment.run.replay.dataset and not folder.replay.exists():
        from repertory._datasets.fill import fill_replay

        fill_replay(experiment, folder)
