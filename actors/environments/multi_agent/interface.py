"""The interface of one environment with several agents. An agent's seat is its index in `agents`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from actors.environments.spaces.records import AnySpace


@dataclass(slots=True)
class Turn:
    """What happened since the last actions, and who acts next. Each dict is keyed by seat."""

    # The observation and the action mask, or None, of each seat that must act. Empty once the game is over.
    views: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    rewards: dict[int, float] = field(default_factory=dict)  # also of seats that have left
    truncated: dict[int, Any] = field(default_factory=dict)  # the final observation of each seat that was cut off
    # Once the game is over: the infos that hold its `is_success` and `statistics`, such as each agent's newest.
    infos: list[Mapping[str, Any]] = field(default_factory=list)
    state: Any = None  # of the whole game, if a critic sees it


class MultiAgentEnv(Protocol):
    """A game in which any of the agents may act at each step. Its end terminates every seat that it did not cut off."""

    agents: tuple[str, ...]  # all that may ever take part

    def spaces(self, seat: int) -> tuple[AnySpace, AnySpace]:
        """A seat's observation space and action space."""

    def reset(self, seed: int | None) -> Turn: ...

    def step(self, actions: Mapping[int, Any]) -> Turn:
        """Play an action for each seat in the last turn's `views`."""

    def whole_state(self) -> Any:
        """What the game shows a central critic now, or None if it has nothing for one."""

    def state_space(self) -> AnySpace | None:
        """That of `whole_state`, if it is declared."""

    def render(self) -> Any:
        """The game as text, or as RGB pixels."""

    def close(self) -> None: ...
