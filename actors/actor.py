"""The actor role: it plays with the learner's newest weights, and sends the experience to the replay server."""

import time

import torch

from actors.seat_runner import SeatRunner
from actors.task_runner import Runner, TaskRunner
from actors.weights import WeightsClient
from protocol.devices import choose_device, prepare_process
from protocol.experiment import Experiment
from protocol.messages import Report
from protocol.meters import Heartbeat
from protocol.multi_agent import MultiAgent
from protocol.role import RoleContext, seeds
from protocol.transport.channel import Channel
from protocol.transport.client import ReplayClient

# Messages that may await the server's acknowledgement. This hides the round trip, and bounds memory if it is down.
MAX_UNACKNOWLEDGED = 8
FIRST_PAUSE = 0.002  # seconds. A blocked actor backs off exponentially from this


class Actor:
    """Steps one `Runner` per task, whenever the rate limiter of that task's tables allows more inserts."""

    def __init__(self, experiment: Experiment, role_context: RoleContext) -> None:
        self._settings = settings = experiment.run.actors
        prepare_process(settings.threads)
        device = choose_device(settings.device, "actors.device")
        seed = seeds(experiment.run.seed, "actor", role_context.slot, *role_context.incarnation)
        torch.manual_seed(int(seed.generate_state(1)[0]))
        self._replay = ReplayClient(Channel(role_context.connect()))
        self._weights = WeightsClient(experiment, self._replay, device)
        self._runners: list[Runner] = []
        for algorithm in experiment.algorithms.values():
            arguments = self._weights, self._replay, role_context.slot, seed.spawn(2)
            if isinstance(algorithm, MultiAgent):
                self._runners.append(SeatRunner(algorithm, *arguments))
            else:
                self._runners.append(TaskRunner(algorithm, experiment.multitask, *arguments))
        self._pause = FIRST_PAUSE
        report = Report("actor", role_context.slot, device=str(device), threads=torch.get_num_threads())
        self._heartbeat = Heartbeat(self._replay.channel, report)

    def step(self, wait: float) -> bool:
        """Handle the server's replies, then advance every task that can, or back off if none can."""
        replay = self._replay
        replay.poll()
        self._heartbeat.beat(self._weights.info)
        if replay.newest_weights > self._weights.info.version:
            self._weights.ask()
        worked = []
        if self._weights.loaded:
            worked = [self._advance(runner) for runner in self._runners]
        if any(worked):
            self._pause = FIRST_PAUSE
        else:
            self._back_off(wait)
        return True

    def _advance(self, runner: Runner) -> bool:
        """Reanalyse one batch if that is due, or else play one step. Returns False if the task is blocked."""
        if runner.reanalyser and runner.reanalyser.due:
            return runner.reanalyser.reanalyse(self._weights.info.progress)
        if runner.awaits_room or self._replay.unacknowledged >= MAX_UNACKNOWLEDGED:
            return False
        if runner.tables.intersection(self._replay.without_credit()):
            return False
        runner.play()
        self._heartbeat.work += self._settings.environments
        return True

    def _back_off(self, longest: float) -> None:
        """Sleep a little longer each time, then ask the server again for insert credit and the weights' version."""
        began = time.monotonic()
        pause = min(self._pause, longest)
        self._pause = min(1.5 * self._pause, 1.0)
        heard = False
        if any(runner.awaits_room for runner in self._runners):
            heard = self._replay.channel.poll(pause)  # the room, and then the weights, end this wait as they arrive
        elif pause:
            time.sleep(pause)
        if not heard:
            self._replay.refresh()
            self._replay.poll(longest)
        self._heartbeat.waited += time.monotonic() - began

    def close(self) -> None:
        """Send the steps that are still buffered, and wait until the server has acknowledged them."""
        for runner in self._runners:
            runner.close()
        self._replay.flush()  # if the server stays down, the supervisor kills this process
        self._replay.channel.close()
