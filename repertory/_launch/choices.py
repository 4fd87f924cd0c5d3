"""Applies what an algorithm chooses for a new run's environment, and gives it the trials to choose by."""

from collections.abc import Callable, Collection
from functools import cached_property

import msgspec

from actors.environments.instances import is_scarce
from actors.environments.simulators import is_batched
from deploy.roles import count_gpus
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.choices import Choice, Memory
from protocol.interfaces.experiment import Experiment
from protocol.settings import Section
from protocol.transport.packing import Array
from repertory._launch.defaults import toml_value
from repertory._launch.memory_test import needed_memory, present_suffices
from repertory._launch.random_play import STEPS, Play, can_test, is_continuing, play_randomly

MAX_TEST_SECONDS = 2.0
MAX_TEST_SHARE = 0.05  # of a budget of steps


def choices_for(experiment: Experiment, given: Collection[str], step_seconds: Callable[[], float]) -> list[Choice]:
    """Those of a run of one task, without the dotted keys that the user has `given`."""
    if experiment.multitask:
        return []
    algorithm = experiment.algorithm()
    choices = algorithm.choices(RandomTrials(algorithm, given, step_seconds))
    if experiment.run.learner.init_from and not experiment.run.offline:
        choices = [*choices, fine_tuning(experiment)]
    return [left for choice in choices if (left := left_open(choice, given)).values]


def fine_tuning(experiment: Experiment) -> Choice:
    return Choice(experiment.algorithm().fine_tuning, "A trained policy is about to play")


def left_open(choice: Choice, given: Collection[str]) -> Choice:
    return Choice({key: value for key, value in choice.values.items() if key not in given}, choice.reason)


def announced(choice: Choice) -> str:
    """Its line in the log."""

    def text(value: object) -> str:
        return f"{value:,.10g}" if isinstance(value, int | float) else toml_value(msgspec.to_builtins(value))

    listed = ", ".join(f"{key} = {text(value)}" for key, value in choice.values.items())
    return f"{choice.reason}, so this run uses {listed}"


class RandomTrials:
    """`Trials` that play only when they are asked, and only where steps are cheap."""

    def __init__(
        self, algorithm: Algorithm[Section], given: Collection[str], step_seconds: Callable[[], float]
    ) -> None:
        self._algorithm = algorithm
        self._given = given
        self._step_seconds = step_seconds

    @cached_property
    def _play(self) -> Play | None:
        run = self._algorithm.run
        if not run.actors.count or is_scarce(run.env) or not can_test(self._algorithm.task):
            return None
        if run.stop.updates or 0 < MAX_TEST_SHARE * run.stop.steps < STEPS:
            return None
        if STEPS * self._step_seconds() > MAX_TEST_SECONDS:
            return None
        # Held actions are compared with as many fresh ones.
        return play_randomly(self._algorithm, suffices=None if self._algorithm.task.continuous else present_suffices)

    def step_seconds(self) -> float:
        run = self._algorithm.run
        return self._step_seconds() if run.actors.count and not is_batched(run.env) else 0.0

    def learns_on_gpu(self) -> bool:
        return self._algorithm.run.learner.device != "cpu" and count_gpus() > 0

    def logged_episode_length(self) -> float | None:
        if not (dataset_id := self._algorithm.run.replay.dataset):
            return None
        from repertory._datasets.storage import open_dataset  # only a run that has a data set imports Minari

        dataset = open_dataset(dataset_id)
        return float(dataset.total_steps / dataset.total_episodes)

    def memory(self) -> Memory | None:
        run = self._algorithm.run
        inputs_are_fixed = run.learner.init_from or run.replay.dataset or run.actors.serve_act
        if "env.history" in self._given or inputs_are_fixed or not self._play:
            return None
        return needed_memory(self._play, may_add_feedback="env.wrappers" not in self._given)

    @property
    def _explores(self) -> bool:
        """With continuous actions, from untrained weights."""
        return bool(self._algorithm.task.continuous) and not self._algorithm.run.learner.init_from

    def is_continuing(self) -> bool:
        return self._explores and self._play is not None and is_continuing(self._play)

    def rewards(self, held_steps: int) -> Array | None:
        if not self._explores or not self._play:
            return None
        return (self._play if held_steps == 1 else play_randomly(self._algorithm, held_steps)).targets[:, 0].numpy()
