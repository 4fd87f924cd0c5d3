"""Chooses between OpenSpiel's own rules for a game and compiled ones."""

from collections.abc import Mapping
from typing import Any

from actors.games.go import Go
from actors.games.in_a_row import InARow
from actors.games.openspiel import OWN_PLANES, OpenSpielGame, load
from actors.games.othello import Othello

COMPILED: dict[str, type[OpenSpielGame]] = {"connect_four": InARow, "tic_tac_toe": InARow, "go": Go, "othello": Othello}


def board_game(text: str, kwargs: Mapping[str, Any]) -> OpenSpielGame:
    """The `Game` that OpenSpiel knows as `text`. Compiled Go and Othello have richer planes than OpenSpiel's."""
    game = load(text, kwargs)
    rules = COMPILED.get(game.get_type().short_name, OpenSpielGame)
    return OpenSpielGame(game) if kwargs.get(OWN_PLANES) and rules is not InARow else rules(game)
