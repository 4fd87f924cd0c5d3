"""`repertory eval`: score a run's checkpoint, or record it playing. `actors/evaluation` does the playing."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, cast

from actors.evaluation.modes import evaluation_mode
from actors.evaluation.scorers import exploring
from actors.evaluation.video import Recording, record
from protocol.algorithm import Algorithm, Policy
from protocol.devices import prepare_process
from protocol.errors import InputError
from protocol.global_random import keeping_global_generators, seed_global_generators
from protocol.multi_agent import MultiAgent
from protocol.role import seeds
from protocol.settings import Section
from protocol.task import Task
from repertory._api.agent import Which, open_checkpoint, open_policy, samples


@keeping_global_generators()
def evaluate(
    run: Path,
    checkpoint: Which,
    episodes: int,
    seed: int,
    against: str | None = None,
    simulations: int | None = None,
    task: str | None = None,
    changes: Mapping[str, Any] | None = None,
    sample: bool | None = None,
) -> dict[str, Any]:
    """Score a checkpoint on episodes that neither the actors nor the run's evaluator have played.

    Returns what `eval --json` prints. A multi-task run is scored on every task, unless `task` names one.
    `changes` overrides the run's settings, and not those of the opponent.
    """
    experiment, networks, counters = open_checkpoint(run, checkpoint, simulations, changes)
    prepare_process(experiment.run.actors.threads)

    def load_opponent(path: str) -> tuple[Task, Policy]:
        algorithm, policy, _ = open_policy(Path(path), None, simulations)
        return algorithm.task, policy

    def score(algorithm: Algorithm[Section]) -> dict[str, Any]:
        seed_global_generators(seeds(seed, "global"))
        if sample is False and isinstance(algorithm, MultiAgent):
            raise InputError("--greedy is for a single agent. Several agents always sample their actions")
        sampled = samples(run, counters, algorithm, sample)
        mode = evaluation_mode(algorithm, networks, sampled)
        result = mode.evaluate(episodes, seeds(seed, "eval"), against, load_opponent)
        return result if isinstance(algorithm, MultiAgent) else result | {"sampled": int(sampled)}

    progress = {"step": counters.weights.updates, "env_steps": counters.weights.env_steps}
    if task is not None or not experiment.multitask:
        return progress | score(experiment.algorithm(task))
    results = {name: score(algorithm) for name, algorithm in experiment.algorithms.items()}
    mean_return = fmean(result["mean_return"] for result in results.values())
    return progress | {"mean_return": mean_return, "tasks": results}


@keeping_global_generators()
def record_episode(
    run: Path,
    checkpoint: Which,
    seed: int,
    simulations: int | None = None,
    task: str | None = None,
    changes: Mapping[str, Any] | None = None,
    sample: bool | None = None,
) -> Recording:
    """Record a checkpoint playing one episode of `task`, or by default of the run's first task."""
    experiment, networks, counters = open_checkpoint(run, checkpoint, simulations, changes)
    prepare_process(experiment.run.actors.threads)
    algorithm = experiment.algorithm(task or experiment.tasks[0].name)
    seed_global_generators(seeds(seed, "global"))
    explore = exploring(seed) if samples(run, counters, algorithm, sample) else None
    steps = record(algorithm, algorithm.policy(networks, explore), seeds(seed, "eval"))
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return cast(Recording, end.value)
