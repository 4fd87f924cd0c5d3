"""Plays an evaluation's games side by side: each copy has a process, and a `play` of its own in a greenlet."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from greenlet import getcurrent, greenlet

from actors.environments.side_by_side.processes import Processes
from actors.evaluation.play import Arena, Ending, OnStep, Results, Work, finish, play, unwatched
from protocol.transport.packing import Array

P = TypeVar("P")
POLL_SECONDS = 0.02


class Lane:
    """The `Calls` of one copy. While it waits for a result, the other lanes play."""

    count = 1

    def __init__(self, processes: Processes, index: int) -> None:
        self._processes = processes
        self._index = index
        self.attribute = processes.attribute
        self.close = processes.close

    def send(self, index: int, call: Callable[..., Any], *arguments: Any) -> None:
        self._processes.send(self._index, call, *arguments)

    def receive(self) -> dict[int, Any]:
        return {0: getcurrent().parent.switch()}


def play_in_lanes(
    processes: Processes,
    arenas: Sequence[Arena[P]],
    players: Callable[[int], Sequence[P]],
    seating: Array,
    seed: np.random.SeedSequence,
    on_step: OnStep,
) -> Work[Results]:
    """As `play`, with an arena and `players` for each lane. `on_step` sees only the first game.

    Each game's lane and seed are fixed in advance, and all games are awaited. So slow games and slow copies have their
    true share of the results, which do not depend on the order in which steps arrive.
    """
    seeds = seed.spawn(len(seating))
    endings: dict[int, Ending] = {}

    def play_lane(index: int) -> None:
        for game in range(index, len(seating), len(arenas)):
            work = play(arenas[index], players(index), seating[game, None], seeds[game], unwatched if game else on_step)
            (endings[game],) = finish(work).endings

    lanes = [greenlet(play_lane) for _ in arenas]
    try:
        for index, lane in enumerate(lanes):
            lane.switch(index)
        while processes.busy:
            for index, result in processes.receive(POLL_SECONDS).items():
                lanes[index].switch(result)
            yield False
    finally:
        for lane in lanes:
            lane.throw()  # which unwinds one that was left in mid-game
    return Results([endings[game] for game in range(len(seating))], seating)
