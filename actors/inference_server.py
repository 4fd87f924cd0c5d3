"""The inference server role: it answers ACT requests with the policy's actions, so outside actors need no torch."""

import time
import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch

from actors.environments.multi_agent.agent_ids import member_playing, playing_as
from actors.environments.trial import recorded_task
from actors.runner import exploration_ranks
from actors.weights import WeightsClient
from protocol.devices import choose_device, prepare_process
from protocol.errors import InputError, unknown
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.experiment import Experiment
from protocol.interfaces.policy import Explore
from protocol.interfaces.task import Situation, Task
from protocol.interfaces.tensor_policy import Acting
from protocol.messages import MAX_ACTORS, Act, Report
from protocol.process.meters import Heartbeat
from protocol.process.role import RoleContext, seeds
from protocol.settings import Section
from protocol.tables import Field
from protocol.transport.access import Keys
from protocol.transport.channel import Channel
from protocol.transport.client import ReplayClient
from protocol.transport.listener import Call, Dispatcher, Listener
from protocol.transport.packing import Array, Column, unpack

MAX_ROWS = 4096  # the most observations in one request. A batch that has this many takes no more requests
RELOAD_SECONDS = 0.05  # between requests for newer weights
STATE = "policy/state"  # the array in which a caller gives a recurrent policy's state


@dataclass(frozen=True)
class _Served:
    """A policy that ACT serves: that of a task, or of one of several agents."""

    algorithm: Algorithm[Section]
    agent: str
    task: Task  # as callers see it
    state_size: int


@dataclass(frozen=True, slots=True)
class _Request:
    """A validated ACT request that waits for the next forward pass."""

    call: Call
    arrays: dict[str, Array]
    rank: Array


class InferenceServer:
    """Batches requests dynamically: all that arrive during one forward pass share the next.

    No request waits for a batch to fill. The server remembers nothing of a caller, who keeps any recurrent state.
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
        self._served: dict[str, _Served] = {}  # by the name that requests give as `task`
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
            self._answer(self._served[task], explore, requests)
        self._heartbeat.work += self._pending_rows
        self._pending.clear()
        self._pending_rows = 0
        return True

    def _enqueue(self, call: Call, request: Act) -> None:
        if request.task not in self._served:
            self._served[request.task] = self._find(request.task or None)
        arrays = _read_arrays(self._served[request.task], call.message.arrays)
        # An outside actor has no slot, so its name decides how much it explores.
        slot = zlib.crc32(call.message.header.client.encode()) % MAX_ACTORS
        rank = exploration_ranks(slot, len(arrays["observation"]))
        self._pending[request.task, request.explore].append(_Request(call, arrays, rank))
        self._pending_rows += len(rank)

    def _find(self, name: str | None) -> _Served:
        """The policy of the task, or in an environment of several agents of the agent, that has this name."""
        if self._experiment.tasks[0].agents:
            team = self._experiment.algorithm()
            member = team.members[member_playing(team, name, "task")]
            assert member.task.spaces
            return _Served(member, name or "", recorded_task(member.run.env, member.task.spaces), 0)
        algorithm = self._experiment.algorithm(name)
        size = algorithm.tensor_policy(self._weights.networks, False).state_size if algorithm.has_tensor_policy else 0
        return _Served(algorithm, "", algorithm.task, size)

    def _answer(self, served: _Served, exploring: bool, requests: list[_Request]) -> None:
        """Run the policy once on all these requests' observations, and reply to each with its own rows."""
        given = {name: np.concatenate([request.arrays[name] for request in requests]) for name in requests[0].arrays}
        rank = np.concatenate([request.rank for request in requests])
        images = {name: given[name] for name in served.task.images}
        first = np.full(len(rank), not served.state_size)  # the caller has cleared the state at an episode's start
        situation = Situation(given["observation"], given.get("legal"), first, images=images)
        info = self._weights.info
        policy = served.algorithm.policy(self._weights.networks, Explore(self._random, rank) if exploring else None)
        recurrent = cast(Acting, policy) if served.state_size else None
        if recurrent:
            recurrent.state = torch.from_numpy(given[STATE]).to(recurrent.state.device)
        with torch.inference_mode():
            decision = playing_as(policy, served.algorithm.task, served.agent).act(situation, info.progress)
        arrays = {"action": decision.action.astype(served.task.action_field.dtype)}
        arrays |= {f"column/{name}": column for name, column in decision.columns.items()}
        if recurrent:
            arrays["next_state"] = recurrent.state.cpu().numpy()
        start = 0
        for request in requests:
            stop = start + len(request.rank)
            request.call.reply(info, {name: array[start:stop] for name, array in arrays.items()})
            start = stop

    def close(self) -> None:
        self._listener.close()
        self._replay.channel.close()


def _read_arrays(served: _Served, arrays: Mapping[str, Column]) -> dict[str, Array]:
    """A request's arrays as the policy takes them: `Task.frames`, each [rows, history, *frame], its masks and state.

    A Dict of Boxes comes as one array for each key.
    """
    task = served.task
    rows = next((column.shape[0] for column in arrays.values() if column.shape), 0)
    if not 1 <= rows <= MAX_ROWS:
        raise InputError(f"ACT takes from 1 to {MAX_ROWS:,} observations along each array's first axis, not {rows:,}")
    stack = (task.history,) if task.history > 1 else ()
    parts = task.layout or {"observation": task.frame.shape}
    fields = {name: Field(task.frame.dtype, (*stack, *shape)) for name, shape in parts.items()}
    fields |= {name: Field(image.frame.dtype, (*stack, *image.frame.shape)) for name, image in task.images.items()}
    if task.masked:
        fields["legal"] = Field("bool", (sum(task.choices),))
    if served.state_size:
        fields[STATE] = Field("float32", (served.state_size,))
        if STATE not in arrays:
            raise InputError(
                f"this policy remembers, so ACT needs its state as {STATE!r}, or as `state` in Python: zeros of "
                f"[rows, {served.state_size}] at an episode's start, and then the previous reply's `next_state`"
            )
    for name in arrays:
        if name not in fields:
            raise unknown("array", name, fields)
    given = {name: _checked_array(arrays, name, (rows, *one.shape), one.dtype) for name, one in fields.items()}
    given["observation"] = np.concatenate([given.pop(name).reshape(rows, task.history, -1) for name in parts], axis=2)
    return given | {name: given[name].reshape(rows, task.history, *one.shape) for name, one in task.frames.items()}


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
