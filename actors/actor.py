"""The acting loop: step each task's environments while its tables have credit, and follow the learner's weights."""

import time

import torch

from actors.task_runner import TaskRunner
from actors.weights import WeightsClient
from protocol.devices import choose_device, prepare_process
from protocol.experiment import Experiment
from protocol.messages import Report
from protocol.meters import Heartbeat
from protocol.role import RoleContext, seeds
from protocol.transport.channel import Channel
from protocol.transport.client import ReplayClient

# Enough never to wait for an acknowledgement in flight, and a bound on memory while the server is away.
MAX_UNACKNOWLEDGED = 8
FIRST_PAUSE = 0.002


class Actor:
    def __init__(self, experiment: Experiment, role_context: RoleContext) -> None:
        self._settings = settings = experiment.run.actors
        prepare_process(settings.threads)
        device = choose_device(settings.device, "actors.device")
        seed = seeds(experiment.run.seed, "actor", role_context.slot, *role_context.incarnation)
        torch.manual_seed(int(seed.generate_state(1)[0]))
        self._replay = ReplayClient(Channel(role_context.connect()))
        self._weights = WeightsClient(experiment, self._replay, device)
        self._runners = [
            TaskRunner(algorithm, experiment.multitask, self._weights, self._replay, role_context.slot, seed.spawn(2))
            for algorithm in experiment.algorithms.values()
        ]
        self._pause = FIRST_PAUSE
        report = Report("actor", role_context.slot, device=str(device), threads=torch.get_num_threads())
        self._heartbeat = Heartbeat(self._replay.channel, report)

    def step(self, wait: float) -> bool:
        replay = self._replay
        replay.poll()
        self._heartbeat.beat(self._weights.info)
        if replay.newest_weights > self._weights.info.version:
            self._weights.ask()
        worked = [self._advance(runner) for runner in self._runners] if self._weights.info.version else []
        if any(worked):
            self._pause = FIRST_PAUSE
        else:
            self._wait(wait)
        return True

    def _advance(self, runner: TaskRunner) -> bool:
        """False if it has to wait."""
        if runner.reanalyser and runner.reanalyser.due:
            return runner.reanalyser.reanalyse(self._weights.info.progress)
        if self._replay.unacknowledged >= MAX_UNACKNOWLEDGED or runner.tables.intersection(
            self._replay.without_credit()
        ):
            return False
        runner.play()
        self._heartbeat.work += self._settings.environments
        return True

    def _wait(self, longest: float) -> None:
        began = time.monotonic()
        time.sleep(min(self._pause, longest))
        self._pause = min(1.5 * self._pause, 1.0)
        self._replay.refresh()
        self._replay.poll(longest)
        self._heartbeat.waited += time.monotonic() - began

    def close(self) -> None:
        for runner in self._runners:
            runner.close()
        self._replay.flush()  # the supervisor ends it if the server stays away too long
        self._replay.channel.close()
