"""What is wrong with a run before it trains: the faults that show in random play, and in its networks."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from hashlib import blake2b
from itertools import islice
from typing import NamedTuple

import numpy as np
from torch import nn

from actors.environments.batched import gymnasium_environments
from actors.environments.instances import is_scarce
from actors.environments.simulators import is_batched
from actors.environments.vector import Environments
from deploy.diagnosis import (
    CLEAR_THE_STATE,
    ENDING_EARLY,
    GIVE_A_REWARD,
    HIDDEN_STATE,
    NO_REWARD,
    ONE_STEP,
    STALE_INPUTS,
    SUSPECTED,
)
from protocol.formats.metrics import Finding
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.choices import FEEDBACK
from protocol.interfaces.experiment import Experiment
from protocol.process.global_random import keeping_global_generators
from protocol.settings import Section
from repertory._launch.choices import RandomTrials
from repertory._launch.memory_test import longest_that_fails
from repertory._launch.step_time import measured_step_seconds

STEPS = 2000
LEAST_STEPS = 500  # from which anything is concluded
LEAST_EPISODES = 10
SHORT_EPISODE = 200
LAUNCH_SECONDS, CHECK_SECONDS = 0.5, 5.0  # of play
LEAST_BUDGET = 10 * STEPS  # of a run whose launch plays
UNSTEADY_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.BatchNorm1d, nn.BatchNorm2d)


class Step(NamedTuple):
    seen: bytes  # the observation that followed it
    is_new: bool  # that differs from the one before
    reward: float
    terminated: bool
    ended: bool


def launch_findings(experiment: Experiment, slow: bool) -> list[Finding]:
    """A rare reward may be meant, so the run judges that. From trained weights, no gain would clear a suspicion."""
    stop = experiment.run.stop
    left_out = (NO_REWARD, *SUSPECTED) if experiment.run.learner.init_from else (NO_REWARD,)
    found = []
    if not (slow or stop.updates or 0 < stop.steps < LEAST_BUDGET):
        with suppress(Exception):  # an environment's errors are for the actors to outlast, or to report
            found = _of_environment(experiment, LAUNCH_SECONDS, thorough=False)
    return [finding for finding in found if finding.cause not in left_out] + _of_networks(experiment)


def check_findings(experiment: Experiment, slow: bool) -> list[Finding]:
    return ([] if slow else _of_environment(experiment, CHECK_SECONDS, thorough=True)) + _of_networks(experiment)


def _of_environment(experiment: Experiment, seconds: float, thorough: bool) -> list[Finding]:
    algorithm = next(iter(experiment.algorithms.values()))
    task, env = algorithm.task, algorithm.run.env
    if not task.spaces or experiment.multitask or task.outside or task.agents or is_scarce(env) or is_batched(env):
        return []
    with keeping_global_generators():
        with closing(gymnasium_environments(env, task, 1)) as environments:
            deadline = time.monotonic() + seconds
            found = _of_play(environments, deadline, thorough)
        return found if found or time.monotonic() >= deadline else _of_memory(experiment)


def _of_memory(experiment: Experiment) -> list[Finding]:
    """Where `lstm` is `auto`, the launch has made this test already, and added what it called for."""
    algorithm = experiment.algorithm()
    if not algorithm.stateless or algorithm.run.algorithm.get("lstm") == "auto":
        return []
    needed = RandomTrials(algorithm, (), partial(measured_step_seconds, experiment)).memory()
    if not needed or needed.frames == 1 or algorithm.task.history > longest_that_fails(needed):
        return []
    stack = f"env.history = {needed.frames}, or " if needed.frames else ""
    feedback = f", and add {FEEDBACK} to env.wrappers" if needed.feedback else ""
    remedy = f"If the task depends on that part, start a new run with {stack}an LSTM, as r2d2 has{feedback}"
    return [Finding(HIDDEN_STATE, needed.evidence, remedy)]


def _of_networks(experiment: Experiment) -> list[Finding]:
    """An algorithm that stores its actors' probabilities compares them with its own, and needs both to agree."""
    algorithm: Algorithm[Section] = next(iter(experiment.algorithms.values()))
    if not (
        algorithm.run.algorithm.get("body")
        and any("log_probability" in one.fields for one in experiment.tables().values())
    ):
        return []
    layers = [layer for layer in experiment.networks().modules() if isinstance(layer, UNSTEADY_LAYERS)]
    if not (names := sorted({type(layer).__name__ for layer in layers if getattr(layer, "p", 1)})):
        return []
    return [
        Finding(
            "The network gives other probabilities while it learns than while it acts",
            f"{algorithm.run.algorithm['body']} has {' and '.join(names)}, so ratios differ from 1 before any step",
            "Remove those layers from algorithm.body. LayerNorm does no such harm",
        )
    ]


def _played(environments: Environments, seed: int, deadline: float) -> Iterator[Step]:
    """The environment always gets the same seed. `seed` decides the actions."""
    environments.reset(np.random.SeedSequence(0))
    random = np.random.default_rng(seed)
    seen = _digest(environments)
    while time.monotonic() < deadline:
        row = environments.step(environments.random_actions(random))
        before, seen = seen, _digest(environments)
        if not row["last"][0]:
            yield Step(
                seen, seen != before, float(row["reward"][0]), not row["discount"][0], bool(environments.ended[0])
            )


def _digest(environments: Environments) -> bytes:
    return blake2b(b"".join(frame.tobytes() for frame in environments.situation.newest.values())).digest()


def _of_play(environments: Environments, deadline: float, thorough: bool) -> list[Finding]:
    """Unless it is `thorough`, play ends once the observation has changed, actions matter, and ending does not pay."""
    other = list(islice(_played(environments, 1, deadline), SHORT_EPISODE if thorough else 20))
    steps: list[Step] = []
    paid, changed, length = False, False, 0
    for step in islice(_played(environments, 0, deadline), STEPS if thorough else LEAST_STEPS):
        steps.append(step)
        length = 0 if step.ended else length + 1
        paid = paid or step.reward > 0 or length > SHORT_EPISODE or (step.ended and not step.terminated)
        changed = changed or step.is_new
        if paid and changed and not thorough and len(steps) >= len(other) and steps[: len(other)] != other:
            return []
    if len(steps) < LEAST_STEPS:
        return []
    played = f"{len(steps):,} random steps"
    found = []
    if not changed and not all(step.ended for step in steps):
        remedy = "Unless it is meant to stay fixed for an episode, have the environment's step return the new one"
        found.append(Finding(STALE_INPUTS, f"It stayed as the reset gave it through {played}", remedy))
    if not other[0].ended and all(step.ended for step in steps[-LEAST_STEPS:]):
        evidence = f"The first was longer, but each of the last {LEAST_STEPS} random steps ended one"
        return [Finding(ONE_STEP, evidence, CLEAR_THE_STATE)]
    if not any(step.reward for step in steps):
        found.append(Finding(NO_REWARD, f"There was no other in {played}", GIVE_A_REWARD))
    if steps[: len(other)] == other and list(islice(_played(environments, 1, deadline), len(steps))) == steps:
        evidence = f"From the same seed, two different series of {played} gave the same observations and rewards"
        remedy = "Have the environment's step apply its action, and any action mask give 1 for the legal ones"
        found.append(Finding("The actions change nothing", evidence, remedy))
    return found if paid else found + _ending_early(steps)


def _ending_early(steps: list[Step]) -> list[Finding]:
    """No step pays, and random play soon terminates. So it does in a small maze, where that is the goal.

    But a goal is one place, which a random walk takes a very uneven time to find, and a failure is any of many.
    """
    ends = [index for index, step in enumerate(steps) if step.ended]
    if len(ends) < LEAST_EPISODES:
        return []
    lengths = np.diff([-1, *ends])
    returns = np.diff([0.0, *np.cumsum([step.reward for step in steps])[ends]])
    has_many_ends = len({steps[index].seen for index in ends}) > 0.9 * len(ends)
    if not (has_many_ends and returns.std() > 0 and 0 < lengths.std() < 0.75 * lengths.mean()):
        return []
    if np.corrcoef(lengths, returns)[0, 1] > -0.8:
        return []
    return [
        Finding(
            ENDING_EARLY,
            f"No step pays more than 0, and all {len(ends)} random episodes terminated, after "
            f"{lengths.mean():.0f} steps on average. The shorter they were, the more they scored",
            "If a termination is a failure, check the sign of the environment's reward, or pay for each step survived",
        )
    ]
