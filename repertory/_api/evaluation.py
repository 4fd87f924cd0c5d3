"""`repertory eval`: score a run's checkpoint, or record it playing. `actors/evaluation` does the playing."""

import sys
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import nn

from actors.evaluation import several_agents
from actors.evaluation.evaluator import evaluation_mode
from actors.evaluation.play import finish
from actors.evaluation.scoring import exploring
from actors.evaluation.single_agent import remarks
from actors.evaluation.video import Recording
from protocol.devices import prepare_process
from protocol.errors import InputError
from protocol.formats.metrics import format_score
from protocol.interfaces.algorithm import Algorithm
from protocol.process.global_random import keeping_global_generators, seed_global_generators
from protocol.process.role import seeds
from protocol.process.watchdog import patiently
from protocol.settings import Section
from repertory._api.loading import Which, open_checkpoint, samples
from repertory._launch.instances import check_can_open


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
    check_can_open(run, experiment.run)
    prepare_process(experiment.run.actors.threads)

    def load_opponent(path: str) -> tuple[Algorithm[Section], nn.ModuleDict]:
        other, its_networks, _ = open_checkpoint(Path(path), None, simulations)
        return other.algorithm(), its_networks

    def score(algorithm: Algorithm[Section]) -> dict[str, Any]:
        seed_global_generators(seeds(seed, "global"))
        mode = evaluation_mode(algorithm, networks)
        if sample is False and mode.always_samples:
            raise InputError("--greedy is for a single agent. Several agents always sample their actions")
        sampled = samples(run, counters, algorithm, sample)
        explore = exploring(0) if sampled else None
        with patiently("the evaluation", algorithm.run.patience if algorithm.task.spaces else 0, _warn):
            result = mode.evaluate(episodes, seeds(seed, "eval"), explore, against, load_opponent)
        return result if mode.always_samples else result | {"sampled": int(sampled)}

    progress = {"step": counters.weights.updates, "env_steps": counters.weights.env_steps}
    if task is not None or not experiment.multitask:
        return progress | score(experiment.algorithm(task))
    results = {name: score(algorithm) for name, algorithm in experiment.algorithms.items()}
    mean_return = fmean(result["mean_return"] for result in results.values())
    return progress | {"mean_return": mean_return, "tasks": results}


def _warn(line: str) -> None:
    print(line, file=sys.stderr)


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
    return finish(evaluation_mode(algorithm, networks).record(seeds(seed, "eval"), explore))


def describe(result: Mapping[str, Any]) -> str:
    """One task's result from `evaluate`, as a line of text."""
    if "self_play_score" in result:
        return f"After {result['step']:,} updates: {several_agents.describe(result)}"
    if "against" in result:
        resignations = f" ({result['resigned']} by resignation)" if result.get("resigned") else ""
        return (
            "After {step:,} updates, against {against}: {wins} won{resignations}, {draws} drawn ({cut_off} cut off), "
            "{losses} lost; {elo:+.0f} ± {elo_interval:.0f} Elo"
        ).format(**result, resignations=resignations)
    mean, spread = format_score(result["mean_return"]), format_score(result["std_return"])
    return (
        "After {step:,} updates: mean return {mean} ± {spread} (from {min_return:g} to {max_return:g}) "
        "over {episodes} episodes{remarks}"
    ).format(**result, mean=mean, spread=spread, remarks=remarks(result))
