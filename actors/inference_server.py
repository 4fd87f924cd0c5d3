"""The role that answers ACT, so that outside actors need no torch."""

import time
import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from actors.task_runner import ranks
from actors.weights import WeightsClient
from protocol.algorithm import Algorithm, Explore
from protocol.devices import choose_device, prepare_process
from protocol.errors import InputError, unknown
from protocol.experiment import Experiment
from protocol.messages import MAX_ACTORS, Act, Report
from protocol.meters import Heartbeat
from protocol.role import RoleContext, seeds
from protocol.settings import Section
from protocol.task import Situation, Task
from protocol.transport.access import Keys
from protocol.transport.channel import Channel
from protocol.transport.client import ReplayClient
from protocol.transport.listener import Call, Dispatcher, Listener
from protocol.transport.packing import Array, Column, unpack

MAX_ROWS = 4096  # of one request. A batch takes no further request once it has as many
RELOAD_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class _Asked:
    call: Call
    observation: Array
    legal: Array | None
    rank: Array


class InferenceServer:
    """All requests that came while it computed share the next forward pass, so none waits for a batch to fill."""

    def __init__(self, experiment: Experiment, role_context: RoleContext, address: str) -> None:
        settings = experiment.run.actors
        prepare_process(settings.threads)
        device = choose_device(settings.device, "actors.device")
        seed = seeds(experiment.run.seed, "act", *role_context.incarnation)
        torch.manual_seed(int(seed.generate_state(1)[0]))
        self._random, self._experiment = np.random.default_rng(seed), experiment
        self._replay = ReplayClient(Channel(role_context.connect()))
        self._weights, self._reload_due = WeightsClient(experiment, self._replay, device), 0.0
        report = Report("act", device=str(device), threads=torch.get_num_threads())
        self._heartbeat = Heartbeat(self._replay.channel, report)
        self._asked: dict[tuple[str, bool], list[_Asked]] = defaultdict(list)
        self._rows = 0
        self._dispatch = Dispatcher({Act: self._take}, lambda: (0, self._weights.info.version))
        self._listener = Listener(address, Keys.of(role_context.folder.path))

    def step(self, wait: float) -> bool:
        began = time.monotonic()
        if began > self._reload_due:
            self._reload_due = began + RELOAD_SECONDS
            self._weights.ask()
        self._heartbeat.beat(self._weights.info)
        self._replay.poll(0.0 if self._weights.info.version else wait)
        arrived = self._listener.wait(wait if self._weights.info.version else 0.0)
        self._heartbeat.waited += time.monotonic() - began
        for peer, frames in self._listener.requests(MAX_ROWS) if arrived and self._weights.info.version else ():
            self._dispatch(peer, frames)
            if self._rows >= MAX_ROWS:
                break
        for (task, explore), asked in self._asked.items():
            self._answer(self._experiment.algorithm(task), explore, asked)
        self._heartbeat.work += self._rows
        self._asked.clear()
        self._rows = 0
        return True

    def _take(self, call: Call, request: Act) -> None:
        task = self._experiment.algorithm(request.task or None).task
        observation, legal = _read(task, call.message.arrays)
        slot = zlib.crc32(call.message.header.client.encode()) % MAX_ACTORS
        self._asked[task.name, request.explore].append(_Asked(call, observation, legal, ranks(slot, len(observation))))
        self._rows += len(observation)

    def _answer(self, algorithm: Algorithm[Section], exploring: bool, asked: list[_Asked]) -> None:
        observation, info = np.concatenate([one.observation for one in asked]), self._weights.info
        masks = [one.legal for one in asked if one.legal is not None]
        situation = Situation(observation, np.concatenate(masks) if masks else None, np.ones(len(observation), bool))
        explore = Explore(self._random, np.concatenate([one.rank for one in asked])) if exploring else None
        with torch.inference_mode():
            decision = algorithm.policy(self._weights.networks, explore).act(situation, info.progress)
        arrays = {"action": decision.action.astype(algorithm.task.row_fields()["action"].dtype)}
        arrays |= {f"column/{name}": column for name, column in decision.columns.items()}
        start = 0
        for one in asked:
            stop = start + len(one.observation)
            one.call.reply(info, {name: array[start:stop] for name, array in arrays.items()})
            start = stop

    def close(self) -> None:
        self._listener.close()
        self._replay.channel.close()


def _read(task: Task, arrays: Mapping[str, Column]) -> tuple[Array, Array | None]:
    """The observations, as [rows, history, *frame], and the masks."""
    shapes = dict(task.layout) if task.layout and "observation" not in arrays else {"observation": task.frame.shape}
    for name in arrays.keys() - shapes.keys() - ({"legal"} if task.masked else set()):
        raise unknown("array", name, shapes)
    rows = next((column.shape[0] for column in arrays.values() if column.shape), 0)
    if not 1 <= rows <= MAX_ROWS:
        raise InputError(f"ACT takes from 1 to {MAX_ROWS:,} observations along each array's first axis, not {rows:,}")
    lead = (rows, task.history) if task.history > 1 else (rows,)
    parts = [_array(arrays, name, (*lead, *shape), task.frame.dtype) for name, shape in shapes.items()]
    frames = np.concatenate([part.reshape(rows, task.history, -1) for part in parts], axis=2)
    legal = _array(arrays, "legal", (rows, task.actions), "bool") if task.masked else None
    return frames.reshape(rows, task.history, *task.frame.shape), legal


def _array(arrays: Mapping[str, Column], name: str, shape: tuple[int, ...], dtype: str) -> Array:
    if name not in arrays:
        raise InputError(f"the array {name!r} is missing")
    column = arrays[name]
    if column.shape != shape:
        raise InputError(f"{name!r} has shape {column.shape}, but {shape} was expected")
    if not np.can_cast(column.dtype, dtype, "same_kind"):
        raise InputError(f"{name!r} has dtype {column.dtype}, but {dtype} was expected")
    with np.errstate(over="ignore"):
        values = unpack(column).astype(dtype)
    if not np.isfinite(values).all():
        raise InputError(f"{name!r} holds a value that is not a finite {dtype}")
    return values
