"""Lets `Copies` hold environments with several agents, so that it rebuilds one that raises as it does any other."""

from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.spaces import Discrete

from actors.environments.contract import ContractError
from actors.environments.multi_agent.making import make_env
from protocol.settings import EnvSettings

MAX_DEALS = 100  # chance alone may end a game, and then another is dealt
TURN = "turn"


class GameCopy(gymnasium.Env[Any, Any]):
    """Takes the seats' actions as its action, and gives the whole `Turn` as `info[TURN]`. All else is a placeholder.

    It never reports an end, so `Copies` leaves it to its owner to begin the next game.
    """

    observation_space = Discrete(1)
    action_space = Discrete(1)

    def __init__(self, settings: EnvSettings) -> None:
        self.game = make_env(settings)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        for _ in range(MAX_DEALS):
            turn = self.game.reset(seed)
            if turn.views:
                return 0, {TURN: turn}
            seed = None
        raise ContractError("has no agent that acts after `reset`")

    def step(self, action: Mapping[int, Any]) -> tuple[int, float, bool, bool, dict[str, Any]]:
        return 0, 0.0, False, False, {TURN: self.game.step(action)}

    def close(self) -> None:
        self.game.close()
