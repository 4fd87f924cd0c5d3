"""The inference server role: it answers ACT and STEP with the policy's actions, so its clients need no torch."""

import time
import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from actors.outside.episodes import OutsideEpisodes
from actors.outside.evaluation import OutsideEvaluation, evaluates_outside
from actors.outside.policies import STATE, ServedPolicy
from actors.runner import exploration_ranks
from actors.weights import WeightsClient
from protocol.devices import choose_device, prepare_process
from protocol.errors import InputError, unknown
from protocol.interfaces.experiment import Experiment
from protocol.interfaces.policy import Explore
from protocol.interfaces.task import EDGES
from protocol.messages import MAX_ACTORS, Act, Report, Status, Step
from protocol.process.meters import Heartbeat
from protocol.process.role import RoleContext, seeds
from protocol.tables import Field
from protocol.transport.access import Keys
from protocol.transport.channel import Channel
from protocol.transport.client import ReplayClient
from protocol.transport.listener import Call, Dispatcher, Handlers, Listener
from protocol.transport.packing import Array, Column, unpack

MAX_ROWS = 4096  # the most observations in one request. A batch that has this many takes no more requests
RELOAD_SECONDS = 0.05  # between requests for newer weights
HELD_BACK_SECONDS = 0.004  # between looks at the replay server, while the learner holds episodes back


@dataclass(frozen=True, slots=True)
class _Request:
    """A validated ACT request that waits for the next forward pass."""

    call: Call
    arrays: dict[str, Array]
    rank: Array


class InferenceServer:
    """Batches requests dynamically: all that arrive during one forward pass share the next.

    No request waits for a batch to fill. A caller of ACT keeps any recurrent state itself.
    For a task that exists only outside it also runs the evaluator, with this `final`, and finishes when that does.
    """

    def __init__(self, experiment: Experiment, role_context: RoleContext, address: str, final: bool = False) -> None:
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
        self._served: dict[str, ServedPolicy] = {}  # by the name that requests give as `task`
        self._pending_rows = 0
        self._evaluation = OutsideEvaluation(experiment, role_context, final) if evaluates_outside(experiment) else None
        self._episodes = OutsideEpisodes(
            experiment, self._replay, self._weights, self._random, self._evaluation, records=not final
        )
        handlers: Handlers = {Act: self._enqueue, Step: self._episodes.take, Status: _answer_health_check}
        self._dispatch = Dispatcher(handlers, lambda: (0, self._weights.info.version))
        self._listener = Listener(address, Keys.of(role_context.folder.path))

    def step(self, wait: float) -> bool:
        began = time.monotonic()
        if self._episodes.waiting:
            wait = min(wait, HELD_BACK_SECONDS)
            self._replay.refresh()
        if began > self._reload_due or self._replay.newest_weights > self._weights.info.version:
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
        self._heartbeat.work += self._pending_rows + self._episodes.act()
        self._pending.clear()
        self._pending_rows = 0
        return self._evaluation is None or self._evaluation.step(len(self._episodes))

    def _enqueue(self, call: Call, request: Act) -> None:
        if request.task not in self._served:
            self._served[request.task] = ServedPolicy.named(
                self._experiment, request.task or None, self._weights.networks
            )
        arrays = _read_arrays(self._served[request.task], call.message.arrays)
        # An outside actor has no slot, so its name decides how much it explores.
        slot = zlib.crc32(call.message.header.client.encode()) % MAX_ACTORS
        rank = exploration_ranks(slot, len(arrays["observation"]))
        self._pending[request.task, request.explore].append(_Request(call, arrays, rank))
        self._pending_rows += len(rank)

    def _answer(self, served: ServedPolicy, exploring: bool, requests: list[_Request]) -> None:
        """Run the policy once on all these requests' observations, and reply to each with its own rows."""
        given = {name: np.concatenate([request.arrays[name] for request in requests]) for name in requests[0].arrays}
        rank = np.concatenate([request.rank for request in requests])
        info = self._weights.info
        explore = Explore(self._random, rank) if exploring else None
        decision, state = served.act(self._weights.networks, given, explore, info.progress)
        arrays = {"action": decision.action} | {f"column/{name}": column for name, column in decision.columns.items()}
        if state is not None:
            arrays["next_state"] = state
        start = 0
        for request in requests:
            stop = start + len(request.rank)
            request.call.reply(info, {name: array[start:stop] for name, array in arrays.items()})
            start = stop

    def close(self) -> None:
        self._listener.close()
        self._episodes.close()
        if self._evaluation:
            self._evaluation.close()
        self._replay.flush()  # if the server stays down, the supervisor kills this process
        self._replay.channel.close()


def _answer_health_check(call: Call, request: Status) -> None:
    """A client sends STATUS while the learner holds its episode back."""
    call.reply({})


def _read_arrays(served: ServedPolicy, arrays: Mapping[str, Column]) -> dict[str, Array]:
    """A request's arrays as the policy takes them: `Task.frames`, each [rows, history, *frame], its masks and state.

    A Dict of Boxes comes as one array for each key.
    """
    task = served.task.for_policy
    rows = next((column.shape[0] for column in arrays.values() if column.shape), 0)
    if not 1 <= rows <= MAX_ROWS:
        raise InputError(f"ACT takes from 1 to {MAX_ROWS:,} observations along each array's first axis, not {rows:,}")
    stack = (task.history,) if task.history > 1 else ()
    parts = task.layout or {"observation": task.frame.shape}
    fields = {name: Field(task.frame.dtype, (*stack, *shape)) for name, shape in parts.items()}
    fields |= {name: Field(part.frame.dtype, (*stack, *part.frame.shape)) for name, part in task.parts.items()}
    if task.blank:
        arrays = {"observation": np.zeros((rows, *stack, 1), np.float32), **arrays}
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
    for name, part in task.parts.items():
        if part.kind == "edges":  # a number that names no node would fail the forward pass of all callers
            links, nodes = given[name][..., 1:3], task.parts[name.removesuffix(EDGES)].frame.shape[0]
            if ((links < 0) | (links >= nodes)).any():
                raise InputError(f"{name!r} links a node outside 0 to {nodes - 1:,}")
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
