"""Records the frames of one game of self-play."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import numpy as np
from msgspec.structs import replace

from actors.environments.multi_agent.seats import Seats
from actors.evaluation.seat_games import SeatGames
from protocol.multi_agent import Lineup, MultiAgent
from protocol.transport.packing import Array


def rendered_game(
    algorithm: MultiAgent, lineup: Lineup, seed: np.random.SeedSequence, show: Callable[[Any], None]
) -> Generator[bool, None, Array]:
    """Play one game, and `show` its environment before each step and at its end. Returns the agents' returns."""
    settings = algorithm.run.env
    if not settings.name.startswith("openspiel:"):
        settings = replace(settings, kwargs=settings.kwargs | {"render_mode": "rgb_array"})
    with closing(Seats(settings, algorithm.tasks, 1)) as seats:
        seats.on_game_over = show
        players = {name: [policy] for name, policy in lineup.items()}
        games = SeatGames(
            seats, players, np.zeros((1, len(seats.agents)), np.int64), algorithm.run.evaluation.step_limit()
        )
        for _ in games.play(seed):
            show(seats.envs[0])
            yield False
    return np.asarray(games.returns[0])
