"""Scores a task that exists only outside: the evaluator runs in the inference server, and clients play its episodes."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from torch import nn

from actors.environments.spaces.actions import Actions
from actors.evaluation.evaluator import Evaluator, evaluation_mode
from actors.evaluation.play import Ending, Results, Work, alone
from actors.evaluation.scoring import Mode, Scorer, ScorerContext
from actors.evaluation.single_agent import MeanReturn, SingleAgent
from actors.evaluation.video import Film
from actors.outside.policies import ServedPolicy
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.experiment import Experiment
from protocol.interfaces.policy import Decision, Explore
from protocol.process.role import RoleContext
from protocol.settings import EvaluationSettings, Section
from protocol.transport.packing import Array

STEP_SECONDS = 0.02  # between steps of an evaluator that has nothing to do
ABSENT_SECONDS = 10.0  # without an open episode, after which the final evaluation is given up


def evaluates_outside(experiment: Experiment) -> bool:
    """Whether the run's evaluator needs clients to play, and so is part of the inference server."""
    return bool(experiment.run.evaluation.episodes) and any(task.outside for task in experiment.tasks)


@dataclass(eq=False)
class Order:
    """Episodes that the evaluator wants played with its `networks`.

    Each is claimed as it starts, as counting the first to finish would favour short ones.
    """

    task: str
    networks: nn.ModuleDict
    settings: EvaluationSettings
    samples: bool
    unclaimed: int
    playing: int = 0
    endings: list[Ending] = field(default_factory=list)

    @property
    def done(self) -> bool:
        return not (self.unclaimed or self.playing)

    def act(
        self, policy: ServedPolicy, actions: Actions, given: Mapping[str, Array], random: np.random.Generator
    ) -> tuple[Decision, Array | None]:
        """As `ServedPolicy.act`."""
        count = len(given["observation"])
        explore = Explore(random, np.zeros(count)) if self.samples else None
        decision, state = policy.act(self.networks, given, explore, 1.0)
        if self.settings.epsilon:
            is_random = random.random(count) < self.settings.epsilon
            decision.action[is_random] = actions.random(policy.situation(given), random)[is_random]
        return decision, state

    def settle(self, ending: Ending | None) -> None:
        """None stands for an episode whose client failed. That says nothing of the policy, so another is played."""
        self.playing -= 1
        if ending:
            self.endings.append(ending)
        else:
            self.unclaimed += 1


class _ByClients(SingleAgent):
    def __init__(self, algorithm: Algorithm[Section], networks: nn.ModuleDict, post: Callable[[Order], None]) -> None:
        super().__init__(algorithm, networks)
        self.post = post

    def scorer(self, context: ScorerContext) -> Scorer:
        return _ClientsReturn(self, context)


class _ClientsReturn(MeanReturn):
    _mode: _ByClients

    def _play(self, samples: bool, episodes: int, seed: int) -> Work[tuple[Results, Film[Array] | None]]:
        mode = self._mode
        order = Order(mode.task.name, mode.networks, mode.run.evaluation, samples, episodes)
        mode.post(order)
        while not order.done:
            yield True
        self._heartbeat.work += sum(ending.length for ending in order.endings)
        return Results(order.endings, alone(episodes)), None


class OutsideEvaluation:
    """The run's evaluator, as `Evaluator` describes it. Its `evaluation.share` is one of the clients' time."""

    def __init__(self, experiment: Experiment, role_context: RoleContext, final: bool) -> None:
        self._final = final
        self._log = role_context.folder.log
        # Otherwise every second episode is left to training, or a rig would spend its first hour on untrained weights.
        self._takes_all = final or bool(experiment.run.evaluation.every)
        self._took_last = True
        self._clock = 0.0
        self._stepped_at = self._present_at = time.monotonic()
        self._order: Order | None = None
        clocked = replace(role_context, clock=lambda: self._clock)
        self._evaluator = Evaluator(experiment, clocked, final, self._mode_of)

    def _mode_of(self, algorithm: Algorithm[Section], networks: nn.ModuleDict) -> Mode:
        if algorithm.task.outside:
            return _ByClients(algorithm, networks, self._post)
        return evaluation_mode(algorithm, networks)

    def _post(self, order: Order) -> None:
        self._order = order

    def claim(self, task: str) -> Order | None:
        """The order for which an episode that starts now is played, or None if it is for training."""
        order = self._order
        if not (order and order.unclaimed and order.task == task):
            return None
        self._took_last = self._takes_all or not self._took_last
        if not self._took_last:
            return None
        order.unclaimed -= 1
        order.playing += 1
        return order

    def step(self, open_episodes: int) -> bool:
        """Let the evaluator work. Returns False once it has finished."""
        now, order = time.monotonic(), self._order
        if order and order.done:
            order = self._order = None
        elif now < self._stepped_at + STEP_SECONDS:
            return True
        self._clock += (now - self._stepped_at) * (order.playing / max(open_episodes, 1) if order else 1.0)
        self._stepped_at = now
        if open_episodes or not order:
            self._present_at = now
        if self._final and now > self._present_at + ABSENT_SECONDS:
            self._log(f"No client began an episode in {ABSENT_SECONDS:g} s, so the final weights have no score")
            return False
        return self._evaluator.step(0.0)

    def close(self) -> None:
        self._evaluator.close()
