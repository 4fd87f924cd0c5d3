"""The acting loop: step each task's environments while its tables have credit, and follow the learner's weights."""

import time

import torch

from actors.lane import Lane
from actors.weights import Follower
from protocol.algorithm import Algorithm
from protocol.channel import Channel
from protocol.client import ReplayClient
from protocol.devices import choose_device, prepare_process
from protocol.messages import Report
from protocol.meters import Heartbeat
from protocol.role import Seat, seeds
from protocol.settings import Section

# Enough never to wait for an acknowledgement in flight, and a bound on memory while the server is away.
MAX_UNACKNOWLEDGED = 8
FIRST_PAUSE = 0.002


class Actor:
    def __init__(self, algorithm: Algorithm[Section], seat: Seat) -> None:
        self._settings = settings = algorithm.run.actors
        prepare_process(settings.threads)
        device = choose_device(settings.device, "actors.device")
        seed = seeds(algorithm.run.seed, "actor", seat.slot, *seat.life)
        torch.manual_seed(int(seed.generate_state(1)[0]))
        self._replay = ReplayClient(Channel(seat.connect()))
        self._weights = Follower(algorithm, self._replay, device)
        self._lanes = [
            Lane(task, part, self._weights, self._replay, seat.slot, seed.spawn(2))
            for task, part in algorithm.parts().items()
        ]
        self._pause = FIRST_PAUSE
        report = Report("actor", seat.slot, device=str(device), threads=torch.get_num_threads())
        self._heartbeat = Heartbeat(self._replay.channel, report)

    def step(self, wait: float) -> bool:
        replay = self._replay
        replay.poll()
        self._heartbeat.beat(self._weights.info)
        if replay.newest_weights > self._weights.info.version:
            self._weights.ask()
        worked = [self._advance(lane) for lane in self._lanes] if self._weights.info.version else []
        if any(worked):
            self._pause = FIRST_PAUSE
        else:
            self._wait(wait)
        return True

    def _advance(self, lane: Lane) -> bool:
        """False if it has to wait."""
        if lane.revising and lane.revising.due:
            return lane.revising.revise(self._weights.info.progress)
        if self._replay.unacknowledged >= MAX_UNACKNOWLEDGED or lane.tables.intersection(self._replay.without_credit()):
            return False
        lane.play()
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
        for lane in self._lanes:
            lane.close()
        self._replay.flush()  # the supervisor ends it if the server stays away too long
        self._replay.channel.close()
