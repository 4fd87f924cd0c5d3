"""Sends the rows of outside episodes to replay, and says when each episode must wait for the learner.

A lane stands for one copy of the environment. Episodes come and go, and each borrows a lane, so that an unroll runs on
from one episode into the next whichever clients play them.
"""

import time
from collections import deque
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from actors.chunker import UnrollChunker, chunker_for
from actors.sender import Sender
from actors.weights import WeightsClient
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.task import Cut
from protocol.messages import MAX_ACTORS, Reserve, Reserved
from protocol.settings import Section
from protocol.tables import Chunks
from protocol.transport.client import ReplayClient
from protocol.transport.packing import Array
from protocol.transport.wire import Message

IDLE_SECONDS = 10.0  # after which a lane that no episode has borrowed sends what it holds, and is dropped
STALL_SECONDS = 1.0  # for which lanes that make no step may keep others from their room
UNROLLS_PER_LANE = 4  # in a round. With more, fewer are cut short, and one client holds more room
SLOT = MAX_ACTORS - 1  # under which the inference server reserves room


class Lane:
    def __init__(self, cut: Cut) -> None:
        self.chunker = chunker_for(replace(cut, pieces=True))  # a client's long episode must not end the run
        self.backlog: deque[Mapping[str, Array]] = deque()  # rows, [1, ...], that are not yet in the chunker
        self.steps = 0  # in the chunker and the backlog


class Lanes:
    """The lanes of a task whose tables pace their writers by credit."""

    def __init__(self, algorithm: Algorithm[Section], sender: Sender) -> None:
        self._cut = algorithm.cut
        self._sender = sender
        self._count = 0
        self._idle: dict[Lane, float] = {}  # with the time at which each was given back

    def borrow(self) -> Lane:
        if self._idle:
            return self._idle.popitem()[0]
        self._count += 1
        return Lane(self._cut)

    def give_back(self, lane: Lane) -> None:
        """Its newest row, if it has any, must be an episode's last."""
        self._idle[lane] = time.monotonic()

    def may_play(self, lane: Lane) -> bool:
        """Whether the lane's episode may have its next action now."""
        return not self._sender.blocked

    def add(self, lane: Lane, row: Mapping[str, Array]) -> None:
        lane.steps += not row["last"][0]
        lane.backlog.append(row)
        self._cut_backlog(lane)

    def _cut_backlog(self, lane: Lane) -> None:
        lane.chunker.append(lane.backlog.popleft())
        while lane.chunker.full:
            self._send(lane, lane.chunker.take())

    def _send(self, lane: Lane, chunks: Chunks | None) -> None:
        if chunks is not None and (steps := self._cut.steps_in(chunks)):
            lane.steps -= steps
            self._sender.add(chunks)

    def tend(self, idle_seconds: float = IDLE_SECONDS) -> None:
        """Empty and drop the lanes that have been idle for this long."""
        overdue = time.monotonic() - idle_seconds
        for lane in [lane for lane, since in self._idle.items() if since <= overdue]:
            if self._empty(lane):
                del self._idle[lane]
                self._count -= 1

    def _empty(self, lane: Lane) -> bool:
        """Send the lane's steps. Returns False if some must wait."""
        if isinstance(lane.chunker, UnrollChunker):
            while lane.steps:
                self._send(lane, lane.chunker.take_short())
        else:
            self._send(lane, lane.chunker.drain())
        return True


class BoundedLanes(Lanes):
    """Under `max_lag`, lanes play in rounds, in each of which they share the room of one reservation.

    A lane takes a place for each unroll that it begins. The round ends when none is left for a lane that has finished
    an unroll. The others' unrolls are then cut short, so nobody waits for a slow client, and no step comes too late.
    """

    def __init__(
        self, algorithm: Algorithm[Section], sender: Sender, replay: ReplayClient, weights: WeightsClient
    ) -> None:
        super().__init__(algorithm, sender)
        self._table = algorithm.bounded_queue() or ""
        self._replay = replay
        self._weights = weights
        self._most_places = max(1, algorithm.max_lag or 0) * algorithm.run.learner.batch_size
        self._beside_actors = not algorithm.task.outside and algorithm.run.actors.count > 0
        self._asking = False  # for the next round's room
        self._in_round = False
        self._version = 0  # of the weights for which the room was granted
        self._places = 0  # not yet taken
        self._placed: dict[Lane, None] = {}  # an ordered set, as is the next
        self._waiting: dict[Lane, None] = {}
        self._finished: set[Lane] = set()  # those that have sent an unroll in this round
        self._stepped_at = 0.0

    def may_play(self, lane: Lane) -> bool:
        if lane not in self._placed:
            self._waiting[lane] = None
            self._deal()
        return lane in self._placed and super().may_play(lane)

    def _deal(self) -> None:
        """Give places to the lanes that have waited longest."""
        while self._waiting and self._places and self._weights.info.version >= self._version:
            lane = next(iter(self._waiting))
            del self._waiting[lane]
            self._places -= 1
            self._placed[lane] = None
            self._cut_backlog(lane)

    def _cut_backlog(self, lane: Lane) -> None:
        self._stepped_at = time.monotonic()
        while lane.backlog and lane in self._placed:
            lane.chunker.append(lane.backlog.popleft())
            if lane.chunker.full:
                self._finish(lane)

    def _finish(self, lane: Lane) -> None:
        assert isinstance(lane.chunker, UnrollChunker)
        del self._placed[lane]
        self._finished.add(lane)
        if (unroll := lane.chunker.take_short()) is not None:
            unroll.rows["version"] = np.full_like(unroll.rows["version"], self._version)
            self._send(lane, unroll)

    def tend(self, idle_seconds: float = IDLE_SECONDS) -> None:
        super().tend(idle_seconds)
        self._deal()
        ends = self._in_round and self._round_is_over()
        if ends:
            for lane in list(self._placed):
                self._finish(lane)
            self._finished.clear()
            self._places = 0
            self._in_round = False
        if self._waiting and not (self._in_round or self._asking):
            self._asking = True
            count = min(UNROLLS_PER_LANE * self._count, self._most_places)
            self._replay.channel.send(Reserve(self._table, count, SLOT), on_reply=self._on_reserved)
        elif ends:
            self._replay.channel.send(Reserve(self._table, 0, SLOT), on_reply=lambda _: None)

    def _round_is_over(self) -> bool:
        if not self._places and (not self._placed or not self._finished.isdisjoint(self._waiting)):
            return True
        if self._weights.info.version < self._version:
            return False
        silence = time.monotonic() - self._stepped_at
        if self._waiting or self._beside_actors:
            return silence > STALL_SECONDS
        return silence > IDLE_SECONDS and all(lane in self._idle for lane in self._placed)

    def _on_reserved(self, reply: Message) -> None:
        self._asking = False
        self._in_round = True
        self._places = reply.body(Reserved).count
        self._version = self._replay.newest_weights = reply.header.weights_version

    def _empty(self, lane: Lane) -> bool:
        if lane.steps:
            self.may_play(lane)
        if lane in self._placed:
            self._finish(lane)
        if not lane.steps:
            self._waiting.pop(lane, None)
        return not lane.steps
