"""Answers STEP: keeps each open episode's frame stack and recurrent state, chooses its actions and records its rows."""

import math
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from actors.environments.spaces.observations import FrameStack
from actors.evaluation.play import Ending
from actors.outside.evaluation import Order, OutsideEvaluation
from actors.outside.lanes import BoundedLanes, Lane, Lanes
from actors.outside.policies import STATE, ServedPolicy
from actors.outside.steps import Seen, StepReader
from actors.sender import Sender
from actors.weights import WeightsClient
from protocol.errors import InputError
from protocol.interfaces.experiment import Experiment
from protocol.interfaces.policy import Decision, Explore
from protocol.interfaces.task import compacted
from protocol.messages import Episode, Step, Stepped
from protocol.transport.client import ReplayClient
from protocol.transport.listener import Call
from protocol.transport.packing import Array
from protocol.transport.peers import Peer
from protocol.transport.values import split

MAX_EPISODES = 1024  # open at once
MAX_CLIENT_EPISODES = 64  # of one client
RECONNECT_SECONDS = 2.0  # for which an episode outlives its client's connection
TEND_SECONDS = 0.25  # between searches for episodes whose clients have gone

_Key = tuple[str, int]  # a client's name, and its number for the episode


@dataclass(frozen=True, eq=False)
class _Task:
    policy: ServedPolicy
    reader: StepReader
    sender: Sender
    lanes: Lanes


@dataclass(eq=False)
class _Episode:
    """It has a `lane` if it is learned from, and an `order` if it is played for an evaluation."""

    task: _Task
    peer: Peer
    step: int  # of the newest request
    whole: bool  # it was seen from its start, so its return counts
    rank: float  # how much it explores
    lane: Lane | None = None
    order: Order | None = None
    heard: float = 0.0  # when the newest request came, or was answered
    score: float = 0.0
    length: int = 0
    stack: FrameStack = field(init=False)
    inputs: dict[str, Array] = field(init=False)  # the policy's, as a batch of one
    row: dict[str, Array] = field(default_factory=dict)  # of the newest observation, while it lacks what followed
    call: Call | None = None  # awaits an action
    answer: tuple[Stepped, dict[str, Array]] | None = None  # to the newest request, kept for a retry
    over: bool = False

    def __post_init__(self) -> None:
        policy = self.task.policy
        self.stack = FrameStack(policy.task.history)
        self.inputs = {STATE: np.zeros((1, policy.state_size), np.float32)}

    def observe(self, seen: Seen) -> None:
        legal = {} if seen.legal is None else {"legal": seen.legal}
        self.inputs |= self.stack.push(seen.frames, None, np.zeros(1, np.bool_)).frames | legal
        self.row = compacted(seen.frames, self.task.policy.task.indexed) | legal


class OutsideEpisodes:
    """Without `records`, as after the learner has ended, episodes are played but not sent to replay."""

    def __init__(
        self,
        experiment: Experiment,
        replay: ReplayClient,
        weights: WeightsClient,
        random: np.random.Generator,
        evaluation: OutsideEvaluation | None,
        records: bool = True,
    ) -> None:
        self._experiment = experiment
        self._replay = replay
        self._weights = weights
        self._random = random
        self._evaluation = evaluation
        self._records = records
        self._tasks: dict[str, _Task] = {}
        self._open: dict[_Key, _Episode] = {}
        self._open_of_client: Counter[str] = Counter()
        self._due: dict[_Episode, None] = {}  # an ordered set of those whose newest observation awaits the policy
        self._tend_due = 0.0

    def __len__(self) -> int:
        return len(self._open)

    @property
    def waiting(self) -> bool:
        """Whether the learner holds some episode back."""
        return bool(self._due)

    def take(self, call: Call, request: Step) -> None:
        """Check a request and note what it tells. `act` answers it. One that is refused changes nothing."""
        key = (call.message.header.client, request.episode)
        if not key[0]:
            raise InputError("STEP needs the header's `client`, under which the episode is kept")
        episode = self._open.get(key)
        task = episode.task if episode else self._task(request.task or None)
        seen = task.reader.read(request, call.message.arrays)
        if episode and seen and request.step == episode.step and not request.end:
            self._answer_again(episode, call)
            return
        if episode and seen:
            if request.step != episode.step + 1 or episode.call:
                expected = episode.step + (episode.call is None)
                raise InputError(f"episode {request.episode} expects step {expected}, not {request.step}")
            self._advance(episode, request, seen)
        if request.end:
            if episode:
                self._end(key, scored=request.end != "failed", statistics=request.statistics)
            call.reply({})
            return
        assert seen
        if episode and episode.order and episode.length >= episode.order.settings.step_limit():
            self._end(key, scored=True, cut_off=True)
            episode = None
        if episode is None:  # also one that was open before a restart, which goes on as a new one
            episode = self._begin(key, task, call.peer, request.step)
            episode.observe(seen)
        episode.peer, episode.call, episode.heard = call.peer, call, time.monotonic()
        self._due[episode] = None

    def _task(self, name: str | None) -> _Task:
        if self._experiment.tasks[0].agents:
            raise InputError("STEP is for a single agent, and this run has several. Use ACT")
        algorithm = self._experiment.algorithm(name)
        if algorithm.imitates:
            raise InputError(f"{algorithm.run.algorithm['name']} takes no episodes, as it would copy its own actions")
        if algorithm.task.name not in self._tasks:
            assert algorithm.task.spaces
            sender = Sender(algorithm, self._experiment.multitask, self._replay)
            lanes = Lanes(algorithm, sender)
            if algorithm.bounded_queue():
                lanes = BoundedLanes(algorithm, sender, self._replay, self._weights)
            policy = ServedPolicy.named(self._experiment, name, self._weights.networks)
            reader = StepReader(algorithm.run.env, algorithm.task.spaces)
            self._tasks[algorithm.task.name] = _Task(policy, reader, sender, lanes)
        return self._tasks[algorithm.task.name]

    def _begin(self, key: _Key, task: _Task, peer: Peer, step: int) -> _Episode:
        if self._open_of_client[key[0]] >= MAX_CLIENT_EPISODES:
            raise InputError(f"this client has {MAX_CLIENT_EPISODES} open episodes, which is the limit. End one first")
        if len(self._open) >= MAX_EPISODES:
            raise InputError(f"the run has {MAX_EPISODES:,} open episodes, which is the limit")
        episode = self._open[key] = _Episode(task, peer, step, whole=step == 0, rank=self._random.random())
        self._open_of_client[key[0]] += 1
        if self._evaluation and episode.whole:
            episode.order = self._evaluation.claim(task.policy.task.name)
        if self._records and not episode.order:
            episode.lane = task.lanes.borrow()
        return episode

    def _answer_again(self, episode: _Episode, call: Call) -> None:
        """A retry. If its own connection has closed, a later one may have overtaken it."""
        if not call.peer.connected:
            return
        episode.peer, episode.heard = call.peer, time.monotonic()
        if episode.call:
            episode.call = call
        elif episode.answer:
            call.reply(*episode.answer)

    def _advance(self, episode: _Episode, request: Step, seen: Seen) -> None:
        episode.step = request.step
        episode.score += request.reward
        episode.length += 1
        self._record(episode, request.reward, discount=float(request.end != "terminated"))
        episode.observe(seen)

    def _record(self, episode: _Episode, reward: float, discount: float, last: bool = False) -> None:
        if episode.lane:
            outcome = {"reward": np.array([reward], np.float32), "discount": np.array([discount], np.float32)}
            missing = {f"info/{key}": np.full(1, np.nan, np.float32) for key in episode.task.policy.algorithm.info_keys}
            episode.task.lanes.add(episode.lane, episode.row | outcome | missing | {"last": np.array([last])})

    def _end(self, key: _Key, scored: bool, statistics: dict[str, float] | None = None, cut_off: bool = False) -> None:
        """End the episode at its newest observation. Nobody knows what an action that was chosen there led to."""
        episode = self._open.pop(key)
        self._open_of_client -= Counter([key[0]])
        episode.over = True
        self._due.pop(episode, None)
        if episode.order:
            ending = Ending([episode.score], episode.length, statistics or {}, cut_off=cut_off)
            episode.order.settle(ending if scored else None)
        elif episode.lane:
            if scored and episode.whole:
                episode.task.sender.add_results([Episode(episode.score, episode.length, statistics or {})])
            if "action" in episode.row or not episode.length:
                self._leave_lane(episode)
            else:  # a last row has the policy's columns too, such as the Q-values that a priority bootstraps from
                self._due[episode] = None

    def _leave_lane(self, episode: _Episode) -> None:
        assert episode.lane
        if episode.length:
            episode.row["action"] = np.zeros_like(episode.row["action"])
            self._record(episode, 0.0, 0.0, last=True)
        episode.task.lanes.give_back(episode.lane)

    def act(self) -> int:
        """Run each policy once, for all episodes that need not wait. Returns how many those were."""
        batches: dict[tuple[_Task, Order | None], list[_Episode]] = defaultdict(list)
        for episode in self._due:
            if episode.over or not episode.lane or episode.task.lanes.may_play(episode.lane):
                batches[episode.task, episode.order].append(episode)
        for (task, order), episodes in batches.items():
            self._act(task, order, episodes)
        if time.monotonic() > self._tend_due:
            self._end_abandoned()
        for task in self._tasks.values():
            task.lanes.tend()
        return sum(map(len, batches.values()))

    def _act(self, task: _Task, order: Order | None, episodes: list[_Episode]) -> None:
        given = {name: np.concatenate([one.inputs[name] for one in episodes]) for name in episodes[0].inputs}
        info = self._weights.info
        if order:
            decision, state = order.act(task.policy, task.reader.actions, given, self._random)
        else:
            explore = Explore(self._random, np.array([one.rank for one in episodes]))
            decision, state = task.policy.act(self._weights.networks, given, explore, info.progress)
        columns = _columns(decision, info.version)
        for index, episode in enumerate(episodes):
            del self._due[episode]
            episode.row |= {name: column[index : index + 1] for name, column in columns.items()}
            if state is not None:
                episode.inputs[STATE] = state[index : index + 1]
            if episode.over:
                self._leave_lane(episode)
            elif episode.call:
                arrays: dict[str, Array] = {}
                action = split(task.reader.actions.one(decision.action[index]), "action", arrays)
                episode.answer = Stepped(action, order is not None, info), arrays
                episode.call.reply(*episode.answer)
                episode.call, episode.heard = None, time.monotonic()

    def _end_abandoned(self) -> None:
        """Truncate the episodes whose clients have gone, or have hung for the run's `patience`."""
        now = time.monotonic()
        self._tend_due = now + TEND_SECONDS
        patience = self._experiment.run.patience or math.inf
        for key, episode in list(self._open.items()):
            gone = not episode.peer.connected and now - episode.heard > RECONNECT_SECONDS
            if gone or (not episode.call and now - episode.heard > patience):
                self._end(key, scored=False)

    def close(self) -> None:
        """Truncate every episode, and send the steps that a learner could still use."""
        for key in list(self._open):
            self._end(key, scored=False)
        self.act()
        for task in self._tasks.values():
            task.lanes.tend(idle_seconds=0.0)


def _columns(decision: Decision, version: int) -> dict[str, Array]:
    return decision.columns | {"action": decision.action, "version": np.full(len(decision.action), version)}
