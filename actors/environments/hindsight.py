"""Hindsight experience replay (Andrychowicz et al., 2017), with its strategy `future`.

Each step is stored again, as if a goal that its episode achieved later had been the desired one. This happens beside
the environment, which has `compute_reward` and each step's `info`. Replay and the learner get ordinary chunks.
"""

import inspect
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from actors.environments.copies import Copies
from actors.environments.info_columns import as_number, success_in
from actors.environments.spaces.observations import ACHIEVED, DESIRED, Observations
from actors.environments.spaces.records import AnySpace, nested, part_at, to_record
from actors.environments.spaces.sets import Padded
from actors.environments.wrapper_stack import attribute_of, layers
from protocol.errors import InputError
from protocol.finite import check_finite
from protocol.interfaces.task import Cut, compacted
from protocol.tables import Chunks
from protocol.transport.packing import Array

LONGEST_PIECE = 1000  # rows. A longer episode is relabelled in pieces


def shows_goals(space: AnySpace) -> bool:
    return isinstance(space, spaces.Dict) and {ACHIEVED, DESIRED} <= space.keys()


def has_goals(env: Any) -> bool:
    """Whether one copy's steps can be relabelled. Behind a `RewardWrapper`, `compute_reward` is not what it pays."""
    space = env.observation_space
    if not shows_goals(space):
        return False
    if to_record(space[ACHIEVED]).shape != to_record(space[DESIRED]).shape:
        return False
    for layer in layers(env):
        if callable(getattr(layer, "compute_reward", None)):
            return True
        if isinstance(layer, gymnasium.RewardWrapper):
            return False
    return False


class Relabelling(NamedTuple):
    """What an algorithm asks for."""

    goals: int  # for each step
    cut: Cut


class _Step(NamedTuple):
    """One step of all copies."""

    observations: Any  # before it, as the copies gave them
    row: Mapping[str, Array]
    infos: list[dict[str, Any]]  # after it


class Hindsight:
    """Keeps each copy's episode, and relabels it at its end. Every relabelled step is a chunk, with its context."""

    def __init__(
        self, name: str, copies: Copies, observations: Observations, wanted: Relabelling, seed: np.random.SeedSequence
    ) -> None:
        self._name = name
        self._copies = copies
        self._observations = observations
        self._wanted = wanted
        self._random = np.random.default_rng(seed)
        self._episodes: list[list[_Step]] = [[] for _ in copies.envs]
        self._context = [0] * copies.num_envs  # the rows that each episode's piece repeats from the piece before
        self._ends_at_goal = False  # whether reaching the goal has ever terminated an episode

    def append(self, observations: Any, row: Mapping[str, Array], infos: list[dict[str, Any]]) -> list[Chunks]:
        """Take a step of all copies, and return the relabelled chunks of each episode whose `last` row it is."""
        step = _Step(observations, row, [dict(info) for info in infos])
        relabelled = []
        for index, episode in enumerate(self._episodes):
            episode.append(step)
            if row["last"][index] or len(episode) >= LONGEST_PIECE + self._context[index]:
                if len(episode) > self._context[index] + 1:
                    relabelled.append(self._relabel(index, episode))
                self._episodes[index] = [] if row["last"][index] else episode[-self._wanted.cut.before - 1 :]
                self._context[index] = max(0, len(self._episodes[index]) - 1)
        return relabelled

    def _relabel(self, index: int, episode: list[_Step]) -> Chunks:
        space: Any = self._copies.single_observation_space
        cut, final = self._wanted.cut, len(episode) - 1
        played = {name: np.stack([step.row[name][index] for step in episode]) for name in episode[0].row}
        seen = nested(
            space, lambda keys, part: _column([part_at(step.observations, keys)[index] for step in episode], part)
        )

        steps = np.arange(self._context[index], final).repeat(self._wanted.goals)
        futures = self._random.integers(steps + 1, final + 1)
        window = np.arange(-cut.before, cut.after + 1)
        inside = (steps[:, None] + window >= 0) & (steps[:, None] + window <= final)
        chunk, place = inside.nonzero()
        offsets, goals = window[place], futures[chunk]
        times = steps[chunk] + offsets

        relabelled = _taken(space, seen, times) | {DESIRED: _taken(space[ACHIEVED], seen[ACHIEVED], goals)}
        encoders = self._observations.encoders.items()
        frames = {name: encoder.many(relabelled) for name, encoder in encoders if not isinstance(encoder, Padded)}
        rows = {name: column[times] for name, column in played.items()} | compacted(frames, self._observations.indexed)
        rows["last"] = times == final
        rows["reward"], rows["discount"] = np.zeros((2, len(times)), np.float32)
        outcomes = _Outcomes(self._copies.envs[index], space, seen, played, [step.infos[index] for step in episode])
        self._ends_at_goal |= outcomes.ended_at_goal
        for row in np.flatnonzero((offsets >= 0) & (offsets < cut.after) & ~rows["last"]):
            rows["reward"][row], terminated = outcomes.under(goals[row], times[row], self._ends_at_goal)
            rows["discount"][row] = not terminated
        check_finite(self._name, "a result of compute_reward", rows["reward"])
        return Chunks(rows, inside.sum(1), offsets == 0)


class _Outcomes:
    """What an episode's steps would have led to under other goals. Times count its rows."""

    def __init__(
        self, env: Any, space: Any, seen: Any, played: Mapping[str, Array], infos: list[dict[str, Any]]
    ) -> None:
        self._compute_reward = attribute_of(env, "compute_reward")
        self._compute_terminated = attribute_of(env, "compute_terminated")
        try:
            inspect.signature(self._compute_reward).bind(ACHIEVED, DESIRED, "info")
        except TypeError:
            raise InputError("the environment's compute_reward must take (achieved_goal, desired_goal, info)") from None
        self._infos = infos
        self._achieved = [_taken(space[ACHIEVED], seen[ACHIEVED], time) for time in range(len(infos))]
        desired = [_taken(space[DESIRED], seen[DESIRED], time) for time in range(len(infos))]
        # `step` may pay more than `compute_reward` knows of, such as a penalty for a crash. That stays.
        self._extras = [played["reward"][time] - self._reward(desired[time], time) for time in range(len(infos) - 1)]
        end = len(infos) - 2
        missed, reached = self._reward(desired[end], end), self._reward(self._achieved[-1], end)
        if missed > reached and not math.isclose(missed, reached, rel_tol=1e-3, abs_tol=1e-6):
            raise InputError(
                f"the environment's compute_reward pays {missed:g} for missing a goal, and only {reached:g} for "
                "reaching it. Correct it, or set algorithm.hindsight = 0"
            )
        terminated = played["discount"][end] == 0
        self.ended_at_goal = bool(terminated and self._succeeded(desired[end], end))
        self._failure_at = end if terminated and not self.ended_at_goal else None

    def under(self, future: int, time: int, ends_at_goal: bool) -> tuple[float, bool]:
        """The reward of the step at `time`, and whether it terminates, if the goal is that achieved at `future`."""
        goal = self._achieved[future]
        if self._compute_terminated:
            at_goal = bool(self._compute_terminated(self._achieved[time + 1], goal, self._infos[time]))
        else:
            at_goal = ends_at_goal and self._reaches(goal, time)
        return self._reward(goal, time) + self._extras[time], at_goal or time == self._failure_at

    def _succeeded(self, goal: Any, time: int) -> bool:
        if self._compute_terminated:
            return bool(self._compute_terminated(self._achieved[time + 1], goal, self._infos[time]))
        success = success_in(self._infos[time].get)
        return self._reaches(goal, time) if success is None else bool(success)

    def _reaches(self, goal: Any, time: int) -> bool:
        """Whether the step earns as much as standing on the goal does."""
        return self._reward(goal, time) >= _number(self._compute_reward(goal, goal, self._infos[time]))

    def _reward(self, goal: Any, time: int) -> float:
        return _number(self._compute_reward(self._achieved[time + 1], goal, self._infos[time]))


def _number(reward: Any) -> float:
    if (number := as_number(reward)) is None:
        raise InputError(
            f"the environment's compute_reward gave {reward!r:.80} for one pair of goals, and not a number"
        )
    return number


def _taken(space: AnySpace, values: Any, times: Array | int) -> Any:
    return nested(space, lambda keys, _: part_at(values, keys)[times])


def _column(values: list[Any], space: spaces.Space[Any]) -> Array:
    return np.fromiter(values, object) if space.shape is None else np.array(values)
