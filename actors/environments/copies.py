"""A Gymnasium vector environment that steps its copies in turn, checks their results, and rebuilds one that raises."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from actors.environments.contract import (
    RESET_FORM,
    STEP_FORM,
    AnyEnv,
    ContractError,
    check_old_api,
    checked_result,
    refusing_breaches,
    stack_observations,
    stack_scalars,
)
from protocol.errors import HangError, InputError, RunError, redacted_traceback
from protocol.process.lifecycle import PROGRESS, building, has_worked, wait_to_retry
from protocol.secrets import redacted_text
from protocol.transport.packing import Array

T = TypeVar("T")

# A copy's error is passed on if it is this many in a row. Errors further apart than HEALTHY_STEPS are not in a row.
MAX_ERRORS = 3
HEALTHY_STEPS = 1000
# The errors of a simulator that is out of reach. They are in a row only while no step works in between.
LOST_CONTACT = (ConnectionError, TimeoutError, EOFError, HangError)

_log = logging.getLogger(__name__)
_vectors: WeakSet["Copies"] = WeakSet()  # all of this process
_most_open: Counter[str] = Counter()  # by name: the most copies that have worked at once in this process


def _one_line(error: Exception) -> str:
    return redacted_text(f"{type(error).__name__}: {error}").splitlines()[0].removesuffix(": ")


def too_many(name: str, others: int, error: Exception) -> RunError:
    """The error for a copy that could not be opened beside `others` that are open."""
    return RunError(
        f"environment {name!r} could not be opened beside {others:,} that {'is' if others == 1 else 'are'} open "
        f"({_one_line(error)}). If it allows only so many at once, set env.instances = {others}"
    )


def build_patiently(name: str, build: Callable[[], T], since: float) -> T:
    """Call `build` until it works, for as long as this process waits for the environment `name` to come back.

    `since` is the monotonic time from which the wait counts.
    """
    reported = False
    while True:
        try:
            with building():
                return build()
        except (ContractError, InputError):
            raise
        except Exception as error:
            if not wait_to_retry(name, since):
                raise
            if not reported:
                cause = redacted_text(repr(error))
                _log.warning("Environment %r cannot be built, and is tried again for `patience` s: %s", name, cause)
                reported = True


class Copies(VectorEnv[Any, Any, Any]):
    """`count` environments that `build` makes, with next-step autoreset. `name` is their id, for messages.

    The info of `reset` and `step` is `{"copies": [each copy's own info], "broken": bool [count]}`. A broken copy raised
    in this step, and was rebuilt and reset: its observation and info are those of the new episode, its reward is 0, and
    it has not ended. The rebuilt copy takes the old one's place in `envs`, and `errors` has its error in one line.

    `instances` is the setting. With it, the copies are taken for clients of a rig or a simulator, so any error
    may stand for lost contact.
    """

    def __init__(self, name: str, build: Callable[[], AnyEnv], count: int, instances: int = 0) -> None:
        self._name = name
        self._instances = instances
        self._lost_contact = Exception if instances else LOST_CONTACT
        self._build = build
        self.num_envs = count
        self.envs: list[AnyEnv] = []
        self.errors: dict[int, str] = {}  # the latest of each copy that has raised in a step
        self._discarded: set[int] = set()  # the copies that are closed and have not been rebuilt
        _vectors.add(self)
        try:
            for _ in range(count):
                self.envs.append(self._open())
            self._declare_spaces()
        except BaseException:
            self.close()
            raise
        self.metadata = {**self.envs[0].metadata, "autoreset_mode": AutoresetMode.NEXT_STEP}
        self.render_mode = self.envs[0].render_mode
        self._seeds: Sequence[int | None] = [None] * count
        self._ended = [False] * count
        self._steps = 0
        self._has_worked = False
        self._errors_in_a_row = [0] * count
        self._last_error_step = [0] * count
        self._failing_since = [0.0] * count  # when each copy last raised after a step that had worked

    def _open(self) -> AnyEnv:
        """Build a further copy. More than have ever worked at once may be too many, which no waiting would cure."""
        others = self._open_copies()
        try:
            if self._instances or not others or others < _most_open[self._name]:
                return build_patiently(self._name, self._build, time.monotonic())
            with building():
                return self._build()
        except (ContractError, InputError):
            raise
        except Exception as error:
            if not others:
                raise
            raise too_many(self._name, others, error) from error

    def _open_copies(self) -> int:
        """Those of this environment in the whole process."""
        return sum(len(one.envs) - len(one._discarded) for one in _vectors if one._name == self._name)

    def _declare_spaces(self) -> None:
        self.single_observation_space = self.envs[0].observation_space
        self.single_action_space = self.envs[0].action_space
        if any(env.action_space != self.single_action_space for env in self.envs[1:]):
            raise InputError(f"environment {self._name!r}: its copies differ in action_space. Give them all the same")
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Reset every copy. `seed` is a list with a seed for each, the first of consecutive seeds, or None."""
        if options is not None:
            raise ValueError("Copies.reset takes no options")
        if isinstance(seed, int):
            seed = range(seed, seed + self.num_envs)
        self._seeds = [None] * self.num_envs if seed is None else list(seed)
        self._ended = [False] * self.num_envs
        self._has_worked = False  # for its new user, if it has been kept
        results = []
        with refusing_breaches(self._name):
            for index, own_seed in zip(range(self.num_envs), self._seeds, strict=True):
                try:
                    with building():
                        results.append(checked_result(self.envs[index].reset(seed=own_seed), 2, RESET_FORM))
                except Exception as error:
                    results.append(self._recover_from_reset(index, error))
            _most_open[self._name] = max(_most_open[self._name], self._open_copies())
            observations, infos = zip(*results, strict=True)
            stacked = stack_observations(self.single_observation_space, observations)
        return stacked, {"copies": list(infos), "broken": np.zeros(self.num_envs, np.bool_)}

    def _recover_from_reset(self, index: int, error: Exception) -> Any:
        """As `_recover`. A client that connects only as it is reset may turn out here to be one too many."""
        others = self._open_copies() - self.num_envs + index
        try:
            return self._recover(index, error)
        except LOST_CONTACT as last_error:
            if not others or others < _most_open[self._name]:
                raise
            raise too_many(self._name, others, last_error) from last_error

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        """Play a batch of actions, or a list with each copy's action. A copy whose episode has ended resets instead."""
        if not isinstance(actions, (np.ndarray, list)):
            actions = iterate(self.action_space, actions)
        self._steps += 1
        broken = np.zeros(self.num_envs, np.bool_)
        with refusing_breaches(self._name):
            observations, rewards, terminations, truncations, infos = zip(*self._play(actions, broken), strict=True)
            stacked = stack_observations(self.single_observation_space, observations)
            reward = stack_scalars(rewards, np.float64, "reward")
            terminated = stack_scalars(terminations, np.bool_, "terminated")
            truncated = stack_scalars(truncations, np.bool_, "truncated")
        if not (self._has_worked or broken.all()):
            self._has_worked = True
            has_worked(self._name)
        self._ended = (terminated | truncated).tolist()
        return stacked, reward, terminated, truncated, {"copies": list(infos), "broken": broken}

    def _play(self, actions: Any, broken: Array) -> list[Any]:
        """Each copy's five results of this step. Marks in `broken` the copies that had to be rebuilt."""
        results: list[Any] = []
        for env, ended, action in zip(self.envs, self._ended, actions, strict=True):
            try:
                if not ended:
                    results.append(checked_result(env.step(action), 5, STEP_FORM))
                    continue
                observation, info = checked_result(env.reset(), 2, RESET_FORM)
            except Exception as error:
                index = len(results)
                observation, info = self._recover(index, error)
                broken[index] = True
                self.errors[index] = _one_line(error)
            results.append((observation, 0.0, False, False, info))
        return results

    def _recover(self, index: int, error: Exception) -> Any:
        """Replace the copy that raised `error`, and return the new one's reset. Raises if the copy keeps failing."""
        if isinstance(error, ContractError | InputError):
            raise error
        check_old_api(error)
        if self._steps - self._last_error_step[index] > HEALTHY_STEPS:
            self._errors_in_a_row[index] = 0
        at_once = self._errors_in_a_row[index] > 0 and self._steps - self._last_error_step[index] <= 1
        lost_contact = isinstance(error, self._lost_contact)
        if not at_once:
            self._failing_since[index] = time.monotonic()
            if lost_contact:
                self._errors_in_a_row[index] = 0
        self._last_error_step[index] = self._steps
        # A client that connects only when it is stepped can be rebuilt while its simulator is still down.
        if not (at_once and lost_contact and wait_to_retry(self._name, self._failing_since[index])):
            self._errors_in_a_row[index] += 1
        if self._errors_in_a_row[index] >= MAX_ERRORS:
            raise error
        PROGRESS.count += 1  # closing has a `patience` of its own, but not the longer one for building
        self._discard(index)
        try:
            result = build_patiently(self._name, partial(self._rebuild, index), self._failing_since[index])
        except Exception as next_error:
            result = self._recover(index, next_error)
        # Only now: if no rebuild helps, the error that is raised is the whole report.
        shown = redacted_traceback(error)
        _log.warning("Copy %d of environment %r raised, and is rebuilt\n%s", index, self._name, shown)
        return result

    def _rebuild(self, index: int) -> Any:
        self._discard(index)
        self.envs[index] = self._build()
        self._discarded.remove(index)
        return checked_result(self.envs[index].reset(seed=self._fresh_seed(index)), 2, RESET_FORM)

    def _fresh_seed(self, index: int) -> int | None:
        """A seed for a rebuilt copy. Its first seed would replay the episodes that led to the error."""
        first = self._seeds[index]
        if first is None:
            return None
        sequence = np.random.SeedSequence([first, self._steps, self._errors_in_a_row[index]])
        return int(sequence.generate_state(1)[0] >> 1)

    def truncate(self, copies: Array) -> None:
        """End the episodes of those that are True in `copies`, as if the last step had."""
        self._ended = (self._ended | copies).tolist()

    def reset_copy(self, index: int) -> Any:
        """Begin a new episode in one copy, without waiting for the next step. Returns its observation and info."""
        try:
            return checked_result(self.envs[index].reset(), 2, RESET_FORM)
        except Exception as error:
            return self._recover(index, error)

    def render(self) -> tuple[Any, ...]:
        return tuple(env.render() for env in self.envs)

    def close_extras(self, **kwargs: Any) -> None:
        for index in range(len(self.envs)):
            self._discard(index)

    def _discard(self, index: int) -> None:
        """Close a copy, once. An error is only logged, so that it neither leaves others open nor hides another."""
        if index in self._discarded:
            return
        self._discarded.add(index)
        try:
            self.envs[index].close()
        except Exception as error:
            shown = redacted_traceback(error)
            _log.warning("Copy %d of environment %r raised as it was closed\n%s", index, self._name, shown)
