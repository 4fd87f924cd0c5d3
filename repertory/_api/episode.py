"""`client.episode()`: for a simulator that runs its own loop, and asks the run for each action."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self, SupportsFloat

from protocol.errors import InputError
from protocol.messages import End, Step, Stepped
from protocol.transport.packing import Array
from protocol.transport.values import joined, split
from protocol.transport.wire import Message


class Episode:
    """One episode. Observations, masks and actions have the form of the environment's spaces.

    The run keeps the frame stack and any recurrent state, and stores the steps. Leaving the `with` block before `end`
    is a truncation. `evaluation` says, after `start`, that the run scores this episode and does not learn from it.
    """

    def __init__(self, send: Callable[[Step, Mapping[str, Array]], Message | None], number: int, task: str) -> None:
        self.evaluation = False
        self._send = send
        self._number = number
        self._task = task
        self._actions = 0  # received so far
        self._ended = False

    def start(self, observation: Any, *, action_mask: Any = None) -> Any:
        """Give the first observation, and get the first action."""
        if self._actions:
            raise InputError("this episode has started. Call `step`, or get the next from `client.episode()`")
        return self._ask(observation, action_mask, 0.0)

    def step(self, observation: Any, reward: SupportsFloat, *, action_mask: Any = None) -> Any:
        """Give what the last action led to, and get the next. It waits while the learner is behind."""
        self._check_started()
        return self._ask(observation, action_mask, reward)

    def end(
        self,
        observation: Any,
        reward: SupportsFloat,
        terminated: bool,
        *,
        action_mask: Any = None,
        statistics: Mapping[str, SupportsFloat] | None = None,
    ) -> None:
        """Give what the final action led to. `terminated` is False at a time limit. `statistics` go to the log."""
        self._check_started()
        numbers = {name: float(value) for name, value in (statistics or {}).items()}
        self._ask(observation, action_mask, reward, "terminated" if terminated else "truncated", numbers)
        self._ended = True

    def _check_started(self) -> None:
        if not self._actions:
            raise InputError("call `start` first, with the episode's first observation")

    def _ask(
        self, observation: Any, mask: Any, reward: SupportsFloat, end: End = "", numbers: dict[str, float] | None = None
    ) -> Any:
        if self._ended:
            raise InputError("this episode has ended. Get the next from `client.episode()`")
        if observation is None:
            raise InputError("the observation is None")
        if not math.isfinite(reward):
            raise InputError(f"the reward is {reward}, which is not finite")
        arrays: dict[str, Array] = {}
        request = Step(self._number, self._actions, self._task, reward=float(reward), end=end, statistics=numbers or {})
        request.observation = split(observation, "observation", arrays)
        request.action_mask = split(mask, "action_mask", arrays)
        reply = self._send(request, arrays)
        if reply is None:
            return None
        body = reply.body(Stepped)
        self._actions += 1
        self.evaluation = body.evaluation
        return joined(body.action, "action", reply.arrays)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._ended:
            return
        self._ended = True
        if kind is not None:
            with suppress(Exception):  # which would hide that error
                self._send(Step(self._number, self._actions, self._task, end="failed"), {})
        elif self._actions:
            self._send(Step(self._number, self._actions, self._task, end="truncated"), {})
