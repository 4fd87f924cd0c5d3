"""Applies what an algorithm chooses for a new run's environment, and gives it the test of memory to choose by."""

from collections.abc import Callable, Collection
from functools import partial

from actors.environments.instances import is_scarce
from protocol.interfaces.choices import Choice, Memory
from protocol.interfaces.experiment import Experiment
from repertory._launch import memory_test

MAX_TEST_SECONDS = 2.0
MAX_TEST_SHARE = 0.05  # of a budget of steps


def choices_for(experiment: Experiment, given: Collection[str], step_seconds: Callable[[], float]) -> list[Choice]:
    """Those of a run of one task, without the dotted keys that the user has `given`."""
    if experiment.multitask:
        return []
    choices = []
    for values, reason in experiment.algorithm().choices(partial(_memory, experiment, given, step_seconds)):
        if left_open := {key: value for key, value in values.items() if key not in given}:
            choices.append(Choice(left_open, reason))
    return choices


def _memory(experiment: Experiment, given: Collection[str], step_seconds: Callable[[], float]) -> Memory | None:
    """Tests only where the steps are cheap, and nothing else has fixed the networks' inputs."""
    algorithm = experiment.algorithm()
    run, task = algorithm.run, algorithm.task
    others_feed_it = run.learner.init_from or run.replay.dataset or run.actors.serve_act or not run.actors.count
    if "env.history" in given or others_feed_it or is_scarce(run.env) or not memory_test.can_test(task):
        return None
    if run.stop.updates or 0 < MAX_TEST_SHARE * run.stop.steps < memory_test.STEPS:
        return None
    if memory_test.STEPS * step_seconds() > MAX_TEST_SECONDS:
        return None
    return memory_test.needed_memory(algorithm)
