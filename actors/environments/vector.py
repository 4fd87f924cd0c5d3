"""`BatchedEnvironments` for Gymnasium.

Gymnasium spends the step after an episode's end on the reset, and ignores its action. That step's row
is the episode's `last`: the final observation, and nothing else. A batched simulator may reset a copy without
spending a step, and then that row comes beside the step's own, as a `Closing`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from actors.environments.atari import ENDS_AT_LOST_LIFE, LIFE_OPTIONS, ShrunkScreens
from actors.environments.autoreset import Restart, Simulator
from actors.environments.contract import AnyVectorEnv, checked_reset, checked_step
from actors.environments.copies import Copies
from actors.environments.hindsight import Hindsight, Relabelling
from actors.environments.ids import Kind, kind_of
from actors.environments.info_columns import InfoColumns
from actors.environments.instances import is_scarce
from actors.environments.masks import Masks
from actors.environments.native import native_vector
from actors.environments.one_copy import copy_builder
from actors.environments.registry import is_atari
from actors.environments.simulators import IsBatchedError, is_batched, make_simulator
from actors.environments.spaces.actions import Actions
from actors.environments.spaces.comparison import check_spaces
from actors.environments.spaces.observations import FrameStack, Observations
from actors.environments.spaces.records import from_record
from actors.environments.wrapper_stack import emulator_of, limit_of
from protocol.finite import check_finite
from protocol.formats.spaces import UNTRIED, Reading, Spaces
from protocol.interfaces.task import OneHots, Situation, compacted
from protocol.messages import Episode
from protocol.process.kept import Loan, borrow
from protocol.settings import SHORT_EPISODE_STEPS, EnvSettings
from protocol.tables import Chunks
from protocol.transport.packing import Array


class Closing(NamedTuple):
    """The `last` rows of the indices `copies`, which were reset within a step. The others' entries mean nothing."""

    copies: Array
    situation: Situation  # with their final observations
    row: dict[str, Array]


def last_row(like: Mapping[str, Array], final: Situation, indexed: OneHots | None) -> dict[str, Array]:
    """The row that ends each copy's episode at `final`. It has the columns of the row `like`."""
    row = {name: np.zeros_like(column) for name, column in like.items()}
    row |= {**compacted(final.newest, indexed), "last": np.ones_like(like["last"])}
    return row if final.legal is None else row | {"legal": final.legal}


def make_vector(settings: EnvSettings, count: int, threads: int, reading: Reading = UNTRIED) -> AnyVectorEnv:
    """Make `count` environments: a native vector form or a batched simulator if there is one, and else `Copies`."""
    vector = native_vector(settings, count, threads, reading)
    if vector is None and (is_batched(settings) or kind_of(settings.name) is Kind.ENVPOOL):
        vector = make_simulator(settings, count, threads, reading)
    if vector is None:
        vector = Copies(settings.name, copy_builder(settings, reading), count, settings.instances)
    return vector


def borrow_vector(settings: EnvSettings, count: int, threads: int, reading: Reading) -> Loan[AnyVectorEnv]:
    """The result of `make_vector`. A scarce simulator is built only if this process has not kept one that suits."""
    recipe = None
    if is_scarce(settings):
        width = None if is_batched(settings) else count
        recipe = (settings, width, reading.form == "copies", reading.replaces, reading.preprocesses_atari)
    try:
        return borrow(settings.name, recipe, partial(make_vector, settings, count, threads, reading))
    except IsBatchedError:  # which is known from now on
        return borrow_vector(settings, count, threads, reading)


class Environments:
    """A Gymnasium vector environment, with its observations encoded and stacked for the policy.

    With the spaces in which a policy was `trained`, it is read as those say, and refused if it does not have them.
    A batched simulator may have another number of copies than `count`.
    """

    situation: Situation
    given: Any  # the newest observations, as the vector environment gave them

    def __init__(
        self,
        settings: EnvSettings,
        count: int,
        threads: int = 1,
        info_keys: Sequence[str] = (),
        reading: Reading = UNTRIED,
        trained: Spaces | None = None,
    ) -> None:
        self.closing: Closing | None = None  # of the last step
        self.relabelled: list[Chunks] = []  # the episodes whose `last` rows the last step gave, under other goals
        self.raised: dict[int, tuple[float, int, str]] = {}
        self.short_episodes = False  # see the setting. It may change between steps
        self._info_keys = info_keys
        self._name = settings.name
        self._history = settings.history
        self._loan = borrow_vector(settings, count, threads, reading)
        self.vector = self._loan.simulator
        self.count = self.vector.num_envs
        self.simulator = self.vector if isinstance(self.vector, Simulator) else None
        self._copies = self.vector if isinstance(self.vector, Copies) else None
        try:
            ale = is_atari(settings)
            self.atari = isinstance(self._copies.envs[0], ShrunkScreens) if self._copies else ale
            observation, action = self.vector.single_observation_space, self.vector.single_action_space
            if trained:
                check_spaces(settings, observation, action, trained)
                observation, action = from_record(trained.observation), from_record(trained.action)
            self.actions = Actions(action, settings.name, reading)
            self.observations = Observations(observation, settings, reading, trained.atari if trained else self.atari)
            self.masks = Masks(settings.name, self.vector, self.actions, reading)
            self.time_limit = limit_of(self.vector, settings.kwargs)  # in steps, or None if it declares none
        except BaseException:
            self.close()
            raise
        # The game plays on after a lost life, so that scores are for whole games, and `step` gives that row the
        # discount of a termination.
        asked = ale and any(settings.kwargs.get(option) for option in LIFE_OPTIONS)
        self._episodic_life = asked or bool(self.vector.metadata.get(ENDS_AT_LOST_LIFE))
        self._action_dtype = np.float32 if self.actions.continuous else np.int32

    def reset(self, seed: np.random.SeedSequence, relabelling: Relabelling | None = None) -> None:
        seeds = seed.generate_state(self.count) >> 1  # ale-py takes 31 bits
        if self._copies:
            observations, info = self._copies.reset(seed=seeds.tolist())
        else:  # other native environments than ale-py's draw for all from one generator
            given = seeds.astype(np.int64) if self.atari else int(seeds[0])
            observations, info = checked_reset(self._name, self.vector, given)
        self.raised = {}
        self.closing = None
        self.ended = np.zeros(self.count, np.bool_)  # the last step ended an episode
        self._cut_short: Array | None = None  # and did so only for `short_episodes`
        self._restarted: Array | None = None  # the last step also began the next
        self.scores = np.zeros(self.count)
        self.lengths = np.zeros(self.count, np.int64)
        self._hindsight = None
        if relabelling and self._copies:
            own_seed = np.random.SeedSequence(seeds.tolist())
            self._hindsight = Hindsight(self._name, self._copies, self.observations, relabelling, own_seed)
        self._stack = FrameStack(self._history)
        self._info_columns = InfoColumns(self._name, self._info_keys, self.count)
        if self._episodic_life:
            self._lives = self._lives_left(info)
        self._observe(observations, info, first=~self.ended, terminated=self.ended)

    def step(self, actions: Array) -> dict[str, Array]:
        """Play the actions, and return each environment's row."""
        before, given, last = self.situation, self.given, self.ended
        if self._restarted is not None:
            last = last & ~self._restarted
            self.scores, self.lengths = self.scores * ~self._restarted, self.lengths * ~self._restarted
            self._info_columns.clear(self._restarted)
        converted = self.actions.many(actions)
        if self.simulator:
            observations, reward, terminated, truncated, info = self.simulator.step(converted)
        elif self._copies is None:
            observations, reward, terminated, truncated, info = checked_step(self._name, self.vector, converted)
        else:
            observations, reward, terminated, truncated, info = self._copies.step(converted)
            self.raised = {
                index: (float(self.scores[index]), int(self.lengths[index]), self._copies.errors[index])
                for index in np.flatnonzero(info["broken"] & ~last).tolist()
            }
            last = last | info["broken"]  # a rebuilt copy's episode is truncated at its last good observation
        playing = ~last
        reward = np.where(last, 0, reward)
        self.ended = (terminated | truncated) & playing
        self.scores = self.scores * playing + reward
        self.lengths = (self.lengths + 1) * playing
        self._cut_short = None
        if self.short_episodes and self._copies:
            self._cut_short = (self.lengths >= SHORT_EPISODE_STEPS) & ~self.ended
            self._copies.truncate(self._cut_short)
            self.ended |= self._cut_short
        with np.errstate(over="ignore"):
            stored_reward = reward.astype(np.float32)
        check_finite(self._name, "a reward", stored_reward, reward)
        self._observe(observations, info, last, terminated)
        continues = playing & ~terminated
        if self._episodic_life:
            lives = self._lives_left(info)
            continues &= lives >= self._lives
            self._lives = lives
        row = {
            **compacted(before.newest, self.observations.indexed),
            "action": (actions.T * playing).T.astype(self._action_dtype),
            "reward": stored_reward,
            "discount": continues.astype(np.float32),
            "last": last,
            **self._info_columns.take(info, playing),
        }
        if before.legal is not None:
            row["legal"] = before.legal
        if self._hindsight:
            self.relabelled = self._hindsight.append(given, row, info["copies"])
        if self.simulator:
            self.closing = self._restarted = None
            if restart := self.simulator.restart():
                self._restart(restart, row, self.simulator.lacks_mask)
        return row

    def _restart(self, restart: Restart, played: dict[str, Array], lacks_mask: Array) -> None:
        """Close the episodes that end with the rows `played`, and go on to the first observations of the next."""
        final = self.situation
        if final.legal is not None and self.masks.source != "observation":  # without its own, it keeps the last mask
            final = replace(final, legal=np.where(lacks_mask[:, None], played["legal"], final.legal))
        row = last_row(played, final, self.observations.indexed)
        self.closing = Closing(np.flatnonzero(restart.copies & ~played["last"]), final, row)
        self._restarted = restart.copies
        legal = self.masks.read(restart.observations, restart.info, self.ended & ~restart.copies)
        frames = self.observations.finite(restart.observations)
        self.situation = self._stack.restart(final, frames, legal, restart.copies)

    def random_actions(self, random: np.random.Generator) -> Array:
        return self.actions.random(self.situation, random)

    def episodes(self) -> list[Episode]:
        """The results of the episodes that the last step ended."""
        unscored = self.simulator.unscored if self.simulator else self._cut_short
        (ended,) = (self.ended if unscored is None else self.ended & ~unscored).nonzero()
        if not len(ended):
            return []
        statistics = self._info_columns.statistics(ended, self.lengths)
        return list(map(Episode, self.scores[ended].tolist(), self.lengths[ended].tolist(), statistics))

    def _lives_left(self, info: dict[str, Any]) -> Array:
        if self._copies:
            return np.array([emulator_of(env).ale.lives() for env in self._copies.envs])
        return np.array(info["lives"])

    def _observe(self, observations: Any, info: dict[str, Any], first: Array, terminated: Array) -> None:
        self.given = observations
        frames = self.observations.finite(observations)
        self.situation = self._stack.push(frames, self.masks.read(observations, info, terminated), first)

    def render(self) -> Array:
        """The first environment's rendering, [height, width, 3]."""
        pictures: Any = self.vector.render()
        return np.asarray(pictures[0])

    def close(self) -> None:
        self._loan.close()
