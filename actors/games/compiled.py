"""Chooses between OpenSpiel's own rules for a game and compiled ones."""

from typing import Any

from actors.games.go import Go
from actors.games.in_a_row import InARow
from actors.games.openspiel import OpenSpielGame
from actors.games.othello import Othello

ALWAYS: dict[str, type[OpenSpielGame]] = {"connect_four": InARow, "tic_tac_toe": InARow}
# These have other planes than OpenSpiel's, so a run keeps the choice that it began with.
ON_REQUEST: dict[str, type[OpenSpielGame]] = {"go": Go, "othello": Othello}


def rules_for(game: Any, compiled_rules: bool) -> OpenSpielGame:
    """The `Game` for a `pyspiel.Game`, given the setting `env.compiled_rules`."""
    compiled = ALWAYS | ON_REQUEST if compiled_rules else ALWAYS
    return compiled.get(game.get_type().short_name, OpenSpielGame)(game)
