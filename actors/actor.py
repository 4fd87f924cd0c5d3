"""The actor role: it plays with the learner's newest weights, and sends the experience to the replay server."""

import logging
import selectors
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from actors.reservation import Reservation, group_sizes
from actors.runner import Runner, exploration_ranks
from actors.weights import WeightsClient
from protocol.compiling.compiled import Compiler
from protocol.devices import choose_device, prepare_process
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.experiment import Experiment
from protocol.messages import Report
from protocol.process.meters import Heartbeat
from protocol.process.role import RoleContext, seeds
from protocol.settings import Section
from protocol.transport.channel import Channel
from protocol.transport.client import ReplayClient

FIRST_PAUSE = 0.002  # seconds. A blocked actor backs off exponentially from this


@dataclass(frozen=True)
class _Player:
    """An actor's copies of one task: a runner for each group of them, and their reservation if the lag is bounded."""

    algorithm: Algorithm[Section]
    runners: list[Runner]
    reservation: Reservation | None

    @property
    def must_resize(self) -> bool:
        """Whether the run wants another number of copies. It says so with a grant, so no unroll is under way."""
        wanted = self.reservation.wanted_copies if self.reservation else 0
        return wanted not in (0, sum(runner.count for runner in self.runners))


class Actor:
    """Steps each task's `Runner`s, whenever the rate limiter of that task's tables allows more inserts."""

    def __init__(self, experiment: Experiment, role_context: RoleContext) -> None:
        settings = experiment.run.actors
        prepare_process(settings.threads)
        device = choose_device(settings.device, "actors.device")
        self._slot = role_context.slot
        self._repeatable = role_context.repeatable
        self._multitask = experiment.multitask
        self._seed = seeds(experiment.run.seed, "actor", role_context.slot, *role_context.incarnation)
        torch.manual_seed(int(self._seed.generate_state(1)[0]))
        self._replay = ReplayClient(Channel(role_context.connect()))
        self._weights = WeightsClient(experiment, self._replay, device)
        # Only a serial run stands still for it. Otherwise the run folder may be on another host.
        log = role_context.folder.log if role_context.repeatable else logging.getLogger(__name__).info
        self._compiler = Compiler.of(experiment.run, role_context.repeatable, log)
        self._players = [self._start(algorithm, role_context.copies) for algorithm in experiment.algorithms.values()]
        self._pause = FIRST_PAUSE
        report = Report("actor", role_context.slot, device=str(device), threads=torch.get_num_threads())
        self._heartbeat = Heartbeat(self._replay.channel, report)

    @property
    def _runners(self) -> list[Runner]:
        return [runner for player in self._players for runner in player.runners]

    def _start(self, algorithm: Algorithm[Section], copies: int) -> _Player:
        """Build this many copies of a task's environment, or with 0 as many as `actors.environments` says."""
        sizes = group_sizes(algorithm, copies)
        queue = algorithm.bounded_queue()
        reservation = Reservation(queue, self._slot, self._replay, self._weights) if queue else None
        build = partial(Runner, algorithm, self._multitask, self._weights, self._replay, reservation)
        groups = np.split(exploration_ranks(self._slot, sum(sizes)), np.cumsum(sizes)[:-1])
        runners = [build(ranks, self._seed, self._compiler, self._repeatable) for ranks in groups]
        if reservation:
            reservation.renew()  # only now that the environments are ready, as other actors may wait for this one
        return _Player(algorithm, runners, reservation)

    def _resize(self) -> None:
        """Replace each task's copies, if the run now wants another number of them."""
        for index, player in enumerate(self._players):
            if player.reservation and player.must_resize:
                for runner in player.runners:
                    runner.close()
                self._players[index] = self._start(player.algorithm, player.reservation.wanted_copies)
        self._heartbeat.report.copies = self._players[0].runners[0].count

    @property
    def at_a_break(self) -> bool:
        """Whether it would lose little by giving up its environments now."""
        return all(runner.stint.at_a_break for runner in self._runners)

    def give_up_environments(self) -> None:
        for runner in self._runners:
            runner.close()

    def take_environments(self) -> None:
        for runner in self._runners:
            runner.open()

    def report(self) -> None:
        """Send a heartbeat if one is due, and handle the server's replies."""
        # Before the poll, or its reply would cut a back-off short, and a serial run would depend on the time.
        self._heartbeat.beat(self._weights.info)
        if not self._replay.channel.idle:
            self._replay.poll()

    def step(self, wait: float) -> bool:
        """Handle the server's replies, then advance every task that can, or wait if none can."""
        self.report()
        self._resize()
        if self._replay.newest_weights > self._weights.info.version:
            self._weights.ask()
        runners = self._runners if self._weights.loaded else []
        if sum(map(self._advance, runners)):
            self._pause = FIRST_PAUSE
        elif stepping := [runner.processes for runner in runners if runner.processes and self._may_play(runner)]:
            with selectors.DefaultSelector() as selector:
                for processes in stepping:
                    selector.register(processes, selectors.EVENT_READ)
                selector.select(wait)
        else:
            self._back_off(wait)
        return True

    def _may_play(self, runner: Runner) -> bool:
        return not (runner.awaits_room or runner.sender.blocked)

    def _advance(self, runner: Runner) -> bool:
        """Reanalyse one batch if that is due, or else play one step. Returns False if the task must wait."""
        if runner.reanalyser and runner.reanalyser.due:
            return runner.reanalyser.reanalyse(self._weights.info.progress)
        steps = runner.play() if self._may_play(runner) else 0
        self._heartbeat.work += steps
        return steps > 0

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
        self.give_up_environments()
        self._replay.flush()  # if the server stays down, the supervisor kills this process
        self._replay.channel.close()
