"""A batch of environments with several agents, whose acting seats are gathered into one input for each policy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import numpy as np
from gymnasium.spaces import Discrete

from actors.environments.contract import refusing_breaches, stack_observations, stack_scalars
from actors.environments.copies import Copies
from actors.environments.info_columns import InfoColumns
from actors.environments.masks import MaskReader
from actors.environments.multi_agent.agent_ids import agent_codes, with_codes
from actors.environments.multi_agent.interface import MultiAgentEnv, Turn
from actors.environments.multi_agent.making import TURN, GameCopy
from actors.environments.multi_agent.state import States
from actors.environments.spaces.observations import FrameStack
from actors.environments.spaces.records import from_record
from actors.environments.spaces.set_trial import SetTrial
from actors.environments.trial import adapters
from protocol.errors import InputError
from protocol.finite import check_finite
from protocol.interfaces.policy import Decision, Policy
from protocol.interfaces.task import Situation, Task, compacted
from protocol.interfaces.tensor_policy import Acting
from protocol.process.lifecycle import close_with_role
from protocol.process.meters import mean_statistics
from protocol.settings import EnvSettings
from protocol.transport.packing import Array


@dataclass(frozen=True, slots=True)
class Views:
    """What some seats of one policy see. Every array has one row for each of them."""

    copies: Array  # the index of the seat's environment
    seats: Array
    situation: Situation

    def only(self, rows: Array) -> "Views":
        return Views(self.copies[rows], self.seats[rows], self.situation.of(rows))


@dataclass(frozen=True, slots=True)
class GameResult:
    """How one game went."""

    returns: Array  # [agents]
    length: int  # in steps
    statistics: dict[str, float]  # each is the mean over the agents that gave it
    error: str = ""  # what the environment raised, if that ended the game


@dataclass(slots=True)
class Consequences:
    """What followed one step of all environments."""

    rewards: Array  # [count, agents]
    truncated: dict[str, Views] = field(default_factory=dict)  # by policy: the final observations
    finished: dict[int, GameResult] = field(default_factory=dict)  # the games that ended, by their environment's index


class PolicySeats:
    """The seats that one policy plays, and the converters between them and that policy."""

    def __init__(self, settings: EnvSettings, task: Task, agents: Sequence[str]) -> None:
        assert task.spaces
        self.seats = np.array([agents.index(agent) for agent in task.agents])
        self.observations, self.actions = adapters(settings, task.spaces)
        self.saw_mask = False
        self._masks = MaskReader(settings.name, self.actions)
        self._masked = task.masked
        self._indexed = task.indexed
        self._codes = agent_codes(task)
        self._place = {seat: place for place, seat in enumerate(self.seats.tolist())}
        self._observation_space = from_record(task.spaces.observation)
        self._action_space = from_record(task.spaces.action)
        self.set_trial = None
        if task.spaces.reading.sets is None:
            self.set_trial = SetTrial(settings, self._observation_space, self.actions, task.spaces.reading)

    def encode(self, views: Sequence[tuple[int, int, Any, Any]], state: Mapping[str, Array] | None = None) -> Views:
        """Each view is an environment's index, a seat, its observation, and its mask or None.

        `state` has the encoded state of each one's game, if a critic sees that.
        """
        copies, seats, observations, masks = zip(*views, strict=True)
        batch = stack_observations(self._observation_space, observations)
        frames = {**self.observations.finite(batch), **(state or {})}
        situation = FrameStack(1).push(frames, self._legal(masks), np.ones(len(views), np.bool_))
        if self.set_trial:
            self.set_trial.see(batch, None if any(mask is None for mask in masks) else situation.legal)
        if self._codes is not None:
            situation = with_codes(situation, self._codes[[self._place[seat] for seat in seats]])
        return Views(np.array(copies), np.array(seats), situation)

    def stored(self, situation: Situation) -> dict[str, Array]:
        """The situation's observations, with the agents' ids, as the columns of `Task.observation_fields`."""
        return compacted(situation.newest, self._indexed)

    def _legal(self, masks: Sequence[Any]) -> Array | None:
        self.saw_mask = self.saw_mask or any(mask is not None for mask in masks)
        if self._masked:
            return self._masks.legal(masks, "the action mask")
        if self.saw_mask and self.actions.mask_size:
            raise self._masks.too_late("an action mask")
        return None

    def convert(self, actions: Array) -> list[Any]:
        """Each of a policy's actions, as the environment takes it."""
        if isinstance(self._action_space, Discrete):  # the common case, at a tenth of the cost
            return list(self.actions.many(actions).tolist())
        return [self.actions.one(action) for action in actions]


class RandomPolicy:
    """Plays uniformly random legal actions."""

    def __init__(self, seats: PolicySeats, random: np.random.Generator) -> None:
        self._actions = seats.actions
        self._random = random

    def act(self, situation: Situation, progress: float) -> Decision:
        return Decision(self._actions.random(situation, self._random))


class Seats:
    """`count` environments that step together. `tasks` is keyed by policy.

    After `reset`, repeat: `choose` the actions of all `views`, then `step`. A game that ends is followed at once by a
    new one. So is a game in which the environment raised, once `Copies` has rebuilt it.
    """

    views: dict[str, Views]  # by policy: the seats that must act, if it has any

    def __init__(self, settings: EnvSettings, tasks: Mapping[str, Task], count: int) -> None:
        self.count = count
        self.on_game_over: Callable[[MultiAgentEnv], None] | None = None  # called before the next game begins
        self._name = settings.name
        self._info_columns = InfoColumns(settings.name, (), 0)
        self._state = next((task.spaces.state for task in tasks.values() if task.spaces), None)
        self._states = States(settings, self._state) if self._state else None
        self._memory: dict[tuple[str, int], Array] = {}  # by policy and player: [count, agents, state_size]
        self.agents = self._open(settings)
        close_with_role(self)
        try:
            if sorted(self.agents) != sorted(agent for task in tasks.values() for agent in task.agents):
                raise InputError(f"environment {self._name!r} has other agents than the run began with")
        except BaseException:
            self.close()
            raise
        self.policies = {name: PolicySeats(settings, task, self.agents) for name, task in tasks.items()}
        policy_by_agent = {agent: name for name, task in tasks.items() for agent in task.agents}
        self.policy_of_seat = [policy_by_agent[agent] for agent in self.agents]

    def _open(self, settings: EnvSettings) -> tuple[str, ...]:
        """Build the environments, and return their agents."""
        self._copies = Copies(settings.name, partial(GameCopy, settings, self._state), self.count)
        return self.envs[0].agents

    @property
    def envs(self) -> list[MultiAgentEnv]:
        return [cast(GameCopy, copy).game for copy in self._copies.envs]

    def reset(self, seed: np.random.SeedSequence) -> None:
        self.returns = np.zeros((self.count, len(self.agents)))  # of the current games, so far
        self.lengths = np.zeros(self.count, np.int64)
        self.chosen: list[dict[int, Any]] = [{} for _ in range(self.count)]  # each environment's actions, by seat
        seeds = (seed.generate_state(self.count) >> 1).tolist()
        _, info = self._copies.reset(seed=seeds)
        with refusing_breaches(self._name):
            self._show([self._begin(index, own[TURN]) for index, own in enumerate(info["copies"])])

    def _begin(self, index: int, turn: Turn) -> Turn:
        """Start to count a new game, from its first turn."""
        self._forget(index)
        self.returns[index] = 0
        self.lengths[index] = 0
        for seat, reward in turn.rewards.items():
            self.returns[index, seat] = reward
        return turn

    def _forget(self, index: int) -> None:
        """Clear the recurrent states of this environment's seats."""
        for states in self._memory.values():
            states[index] = 0

    def choose(
        self, name: str, players: Sequence[Policy], player_of_seat: Array, progress: float
    ) -> list[tuple[int, Views, Decision]]:
        """Let each acting seat of the policy `name` be played by the player whose index `player_of_seat` holds.

        player_of_seat: [count, agents]. Returns each player's index, what it saw and what it chose.
        """
        views = self.views[name]
        indices = player_of_seat[views.copies, views.seats]
        choices = []
        for index in np.unique(indices).tolist():
            own = views.only(indices == index)
            decision = self._decide((name, index), players[index], own, progress)
            actions = self.policies[name].convert(decision.action)
            for copy, seat, action in zip(own.copies.tolist(), own.seats.tolist(), actions, strict=True):
                self.chosen[copy][seat] = action
            choices.append((index, own, decision))
        return choices

    def _decide(self, key: tuple[str, int], player: Policy, views: Views, progress: float) -> Decision:
        """Each seat has a recurrent state of its own, which only its own turns change."""
        if not (isinstance(player, Acting) and player.state_size):
            return player.act(views.situation, progress)
        shape = (self.count, len(self.agents), player.state_size)
        if key not in self._memory or self._memory[key].shape != shape:
            self._memory[key] = np.zeros(shape, np.float32)
        states, seats = self._memory[key], (views.copies, views.seats)
        decision, states[seats] = player.act_from(states[seats], views.situation, progress)
        return decision

    def choose_randomly(self, random: np.random.Generator) -> None:
        for name in self.views:
            self.choose(name, [RandomPolicy(self.policies[name], random)], np.zeros(self.returns.shape, np.int64), 0)

    def step(self) -> Consequences:
        """Play the chosen actions."""
        with refusing_breaches(self._name):
            *_, info = self._copies.step(self.chosen)
            turns: list[Turn] = [own[TURN] for own in info["copies"]]
            rebuilt = {}  # the first turn of each copy that raised
            for index in np.flatnonzero(info["broken"]).tolist():
                rebuilt[index] = turns[index]
                turns[index] = Turn()
            self.chosen = [{} for _ in range(self.count)]
            result = Consequences(self._rewards(turns))
            self.returns += result.rewards
            self.lengths += ~info["broken"]
            finals = [
                (index, seat, final, None) for index, turn in enumerate(turns) for seat, final in turn.truncated.items()
            ]
            result.truncated = self._by_policy(finals, turns)
            for index, turn in enumerate(turns):
                if index in rebuilt:
                    error = self._copies.errors[index]
                    result.finished[index] = GameResult(self.returns[index].copy(), int(self.lengths[index]), {}, error)
                    turns[index] = self._begin(index, rebuilt[index])
                elif not turn.views:
                    statistics = self._statistics(turn.infos)
                    result.finished[index] = GameResult(
                        self.returns[index].copy(), int(self.lengths[index]), statistics
                    )
                    if self.on_game_over:
                        self.on_game_over(self.envs[index])
                    turns[index] = self._begin(index, self._copies.reset_copy(index)[1][TURN])
            self._show(turns)
        return result

    def _statistics(self, infos: list[Mapping[str, Any]]) -> dict[str, float]:
        """Read each info as that of a single agent's last step, and average them."""
        if not infos:
            return {}
        ones = np.ones(len(infos), np.bool_)
        self._info_columns.take({"copies": infos}, ones)
        return mean_statistics(self._info_columns.statistics(np.arange(len(infos)), ones))

    def _rewards(self, turns: Sequence[Turn]) -> Array:
        rewards = np.zeros(self.returns.shape)
        given = [(index, seat, reward) for index, turn in enumerate(turns) for seat, reward in turn.rewards.items()]
        if given:
            copies, seats, values = zip(*given, strict=True)
            rewards[copies, seats] = stack_scalars(values, np.float64, "reward")
        with np.errstate(over="ignore"):
            check_finite(self._name, "a reward", rewards.astype(np.float32), rewards)
        return rewards

    def _show(self, turns: Sequence[Turn]) -> None:
        views = [(index, seat, *view) for index, turn in enumerate(turns) for seat, view in turn.views.items()]
        self.views = self._by_policy(views, turns)

    def _by_policy(self, views: Sequence[tuple[int, int, Any, Any]], turns: Sequence[Turn]) -> dict[str, Views]:
        grouped: dict[str, list[tuple[int, int, Any, Any]]] = {}
        for view in views:
            grouped.setdefault(self.policy_of_seat[view[1]], []).append(view)
        return {name: self.policies[name].encode(own, self._state_of(own, turns)) for name, own in grouped.items()}

    def _state_of(self, views: Sequence[tuple[int, int, Any, Any]], turns: Sequence[Turn]) -> dict[str, Array]:
        if not self._states:
            return {}
        copies, rows = np.unique([view[0] for view in views], return_inverse=True)
        return {
            name: frames[rows] for name, frames in self._states.encode([turns[copy].state for copy in copies]).items()
        }

    def close(self) -> None:
        self._copies.close()
