"""The acting loop: step many environments, send their chunks, follow the learner's weights."""

import math
import time
from contextlib import suppress

import numpy as np
import torch

from actors.cutter import Cutter, EpisodeCutter
from actors.environments.factory import make_environments
from actors.revising import Revising
from actors.weights import Follower
from protocol.algorithm import Algorithm, Explore
from protocol.channel import Channel
from protocol.client import ReplayClient
from protocol.devices import choose_device, prepare_process
from protocol.messages import Episode, Report
from protocol.meters import Heartbeat
from protocol.packing import Array
from protocol.role import Seat, seeds
from protocol.settings import Section
from protocol.tables import Chunks

# Enough never to wait for an acknowledgement in flight, and a bound on memory while the server is away.
MAX_UNACKNOWLEDGED = 8
FIRST_PAUSE = 0.002
GOLDEN = (math.sqrt(5) - 1) / 2


def ranks(slot: int, environments: int) -> Array:
    """Evenly spread over [0, 1), and shifted for each slot so that actors fill each other's gaps."""
    return (np.arange(environments) + slot * GOLDEN % 1) / environments


def first_items(chunks: Chunks) -> Array:
    """[chunks]: the row of each one's oldest item."""
    assert chunks.lengths is not None and chunks.item is not None
    items = np.flatnonzero(chunks.item)
    return np.asarray(items[items.searchsorted(chunks.lengths.cumsum() - chunks.lengths)])


class Actor:
    def __init__(self, algorithm: Algorithm[Section], seat: Seat) -> None:
        run = algorithm.run
        prepare_process(run.actors.threads)
        device = choose_device(run.actors.device, "actors.device")
        games, exploration, noise = seeds(run.seed, "actor", seat.slot, *seat.life).spawn(3)
        torch.manual_seed(int(noise.generate_state(1)[0]))
        self._algorithm = algorithm
        self._environments = make_environments(run, algorithm.task, run.actors.environments, run.actors.opening_moves)
        self._environments.reset(games)
        self._replay = ReplayClient(Channel(seat.connect()))
        self._weights = Follower(algorithm, self._replay, device)
        explore = Explore(np.random.default_rng(exploration), ranks(seat.slot, run.actors.environments))
        self._policy = algorithm.policy(self._weights.networks, explore)
        revision = algorithm.revision(self._weights.networks, explore)
        self._revising = Revising(revision, self._replay) if revision else None
        self._cutter = EpisodeCutter() if algorithm.cut.whole else Cutter(algorithm.cut)
        self._episodes: list[Episode] = []
        self._steps, self._pause = 0, FIRST_PAUSE
        self._tables: set[str] = set()  # those that it feeds. One that the learner feeds must not hold it up
        report = Report("actor", seat.slot, device=str(device), threads=torch.get_num_threads())
        self._heartbeat = Heartbeat(self._replay.channel, report)

    def step(self, wait: float) -> bool:
        replay = self._replay
        replay.poll()
        self._heartbeat.beat(self._weights.info)
        if replay.newest_weights > self._weights.info.version:
            self._weights.ask()
        welcome = replay.unacknowledged < MAX_UNACKNOWLEDGED and self._tables.isdisjoint(replay.without_credit())
        revising = self._revising if self._revising and self._revising.due else None
        if revising and revising.ready:
            with torch.inference_mode():
                revising.revise(self._weights.info.progress)
        elif self._weights.info.version and welcome and not revising:
            self._play()
        else:
            self._wait(wait)
        return True

    def _play(self) -> None:
        with torch.inference_mode():
            decision = self._policy.act(self._environments.situation, self._weights.info.progress)
        version = np.full(self._environments.count, self._weights.info.version)
        self._cutter.append(self._environments.step(decision.action) | decision.columns | {"version": version})
        self._episodes += self._environments.episodes()
        self._heartbeat.work += self._environments.count
        if self._revising:
            self._revising.played(self._environments.count)
        self._steps, self._pause = self._steps + 1, FIRST_PAUSE
        if not self._cutter.full and self._steps % self._algorithm.run.actors.reload_every == 0:
            self._replay.refresh()
        while self._cutter.full:
            self._send(self._cutter.take())

    def _wait(self, longest: float) -> None:
        began = time.monotonic()
        time.sleep(min(self._pause, longest))
        self._pause = min(1.5 * self._pause, 1.0)
        self._replay.refresh()
        self._replay.poll(longest)
        self._heartbeat.waited += time.monotonic() - began

    def _send(self, played: Chunks | None) -> None:
        if played is not None:
            steps = played.items
            played.per_chunk["weights_version"] = played.rows.pop("version")[first_items(played)]
            for table, chunks in self._algorithm.record(played).items():
                self._tables.add(table)
                self._replay.add(table, chunks, steps)
                steps = 0  # counted once, however many tables take them
        if self._episodes:
            self._replay.add_results(self._episodes)
        self._episodes = []

    def close(self) -> None:
        self._send(self._cutter.drain())
        with suppress(TimeoutError):  # the server is down, and the run must still be able to end
            self._replay.flush(patience=2.0)
        self._replay.channel.close()
        self._environments.close()
