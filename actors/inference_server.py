"""The inference server role: it answers ACT requests with the policy's actions, so outside actors need no torch."""

import time
import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from actors.runner import exploration_ranks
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

MAX_ROWS = 4096  # the most observations in one request. A batch that has this many takes no more requests
RELOAD_SECONDS = 0.05  # between requests for newer weights


@dataclass(frozen=True, slots=True)
class _Request:
    """A validated ACT request that waits for the next forward pass."""

    call: Call
    observation: Array
    images: dict[str, Array]
    legal: Array | None
    rank: Array


class InferenceServer:
    """Batches requests dynamically: all that arrive during one forward pass share the next.

    No request waits for a batch to fill.
    """

    def __init__(self, experiment: Experiment, role_context: RoleContext, address: str) -> None:
        settings = experiment.run.actors
        prepare_process(settings.threads)
        device = choose_device(settings.device, "actors.device")
        seed = seeds(experiment.run.seed, "act", *role_context.incarnation)
        torch.manual_seed(int(seed.generate_state(1)[0]))
        self._random = np.random.default_rng(seed)
        self._experiment = experiment
        self._replay = ReplayClient(Channel(role_context.connect()))
        self._weights = WeightsClient(experiment, self._replay, device)
        self._reload_due = 0.0
        report = Report("act", device=str(device), threads=torch.get_num_threads())
        self._heartbeat = Heartbeat(self._replay.channel, report)
        self._pending: dict[tuple[str, bool], list[_Request]] = defaultdict(list)  # by task and `explore`
        self._pending_rows = 0
        self._dispatch = Dispatcher({Act: self._enqueue}, lambda: (0, self._weights.info.version))
        self._listener = Listener(address, Keys.of(role_context.folder.path))

    def step(self, wait: float) -> bool:
        began = time.monotonic()
        if began > self._reload_due:
            self._reload_due = began + RELOAD_SECONDS
            self._weights.ask()
        self._heartbeat.beat(self._weights.info)
        # Requests stay in the socket until the first weights are loaded, so until then wait on the replay server.
        self._replay.poll(0.0 if self._weights.loaded else wait)
        arrived = self._listener.wait(wait if self._weights.loaded else 0.0)
        self._heartbeat.waited += time.monotonic() - began
        if arrived and self._weights.loaded:
            for peer, frames in self._listener.requests(MAX_ROWS):
                self._dispatch(peer, frames)
                if self._pending_rows >= MAX_ROWS:
                    break
        for (task, explore), requests in self._pending.items():
            self._answer(self._experiment.algorithm(task), explore, requests)
        self._heartbeat.work += self._pending_rows
        self._pending.clear()
        self._pending_rows = 0
        return True

    def _enqueue(self, call: Call, request: Act) -> None:
        task = self._experiment.algorithm(request.task or None).task
        observation, images, legal = _read_observations(task, call.message.arrays)
        # An outside actor has no slot, so its name decides how much it explores.
        slot = zlib.crc32(call.message.header.client.encode()) % MAX_ACTORS
        rank = exploration_ranks(slot, len(observation))
        self._pending[task.name, request.explore].append(_Request(call, observation, images, legal, rank))
        self._pending_rows += len(observation)

    def _answer(self, algorithm: Algorithm[Section], exploring: bool, requests: list[_Request]) -> None:
        """Run the policy once on all these requests' observations, and reply to each with its own rows."""
        observation = np.concatenate([request.observation for request in requests])
        info = self._weights.info
        masks = [request.legal for request in requests if request.legal is not None]
        legal = np.concatenate(masks) if masks else None
        images = {
            name: np.concatenate([request.images[name] for request in requests]) for name in algorithm.task.images
        }
        situation = Situation(observation, legal, np.ones(len(observation), bool), images=images)
        explore = Explore(self._random, np.concatenate([request.rank for request in requests])) if exploring else None
        with torch.inference_mode():
            decision = algorithm.policy(self._weights.networks, explore).act(situation, info.progress)
        arrays = {"action": decision.action.astype(algorithm.task.row_fields()["action"].dtype)}
        arrays |= {f"column/{name}": column for name, column in decision.columns.items()}
        start = 0
        for request in requests:
            stop = start + len(request.observation)
            request.call.reply(info, {name: array[start:stop] for name, array in arrays.items()})
            start = stop

    def close(self) -> None:
        self._listener.close()
        self._replay.channel.close()


def _read_observations(task: Task, arrays: Mapping[str, Column]) -> tuple[Array, dict[str, Array], Array | None]:
    """A request's observations, [rows, history, *frame], further images, and action masks, [rows, actions] or None.

    A Dict observation may come flat as `observation`, or as one array per part.
    """
    in_parts = task.layout and "observation" not in arrays
    shapes = dict(task.layout) if in_parts else {"observation": task.frame.shape}
    for name in arrays:
        if name not in shapes and name not in task.images and not (name == "legal" and task.masked):
            raise unknown("array", name, shapes)
    rows = next((column.shape[0] for column in arrays.values() if column.shape), 0)
    if not 1 <= rows <= MAX_ROWS:
        raise InputError(f"ACT takes from 1 to {MAX_ROWS:,} observations along each array's first axis, not {rows:,}")
    leading = (rows, task.history) if task.history > 1 else (rows,)
    parts = [_checked_array(arrays, name, (*leading, *shape), task.frame.dtype) for name, shape in shapes.items()]
    frames = np.concatenate([part.reshape(rows, task.history, -1) for part in parts], axis=2)
    legal = _checked_array(arrays, "legal", (rows, sum(task.choices)), "bool") if task.masked else None
    images = {}
    for name, image in task.images.items():
        values = _checked_array(arrays, name, (*leading, *image.frame.shape), image.frame.dtype)
        images[name] = values.reshape(rows, task.history, *image.frame.shape)
    return frames.reshape(rows, task.history, *task.frame.shape), images, legal


def _checked_array(arrays: Mapping[str, Column], name: str, shape: tuple[int, ...], dtype: str) -> Array:
    """The named array as `dtype`. Refuses it if it is missing, has the wrong shape or dtype, or is not finite."""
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
