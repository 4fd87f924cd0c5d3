"""How the Go Text Protocol (GTP) names the games, colours and moves of OpenSpiel's Go and Othello."""

import math

from actors.games.openspiel import OpenSpielGame
from protocol.errors import InputError
from protocol.interfaces.task import Task

TITLES = {"go": "Go", "othello": "Othello"}  # as the command `set_game` names them
COLOURS = ("black", "white")  # of players 0 and 1


class GtpNames:
    """The board size, komi and vertices of one game. A vertex is a move's name, such as `d3` or `pass`."""

    def __init__(self, task: Task) -> None:
        game = task.game
        if not isinstance(game, OpenSpielGame) or game.name not in TITLES:
            raise InputError(f"GTP is for openspiel:go and openspiel:othello, and the run learned {task.name}")
        start = game.new_state()
        if game.parameters.get("handicap", 0) > 1:
            raise InputError("GTP is for Go without a handicap, and the run learned with one")
        self.title = TITLES[game.name]
        self.is_go = game.name == "go"
        self.size = math.isqrt(game.actions - 1)
        self.komi: float = game.parameters.get("komi", 0)
        # OpenSpiel's names are GTP's, after the colour that it puts before them in Go.
        self.vertices = [start.action_to_string(0, move).split()[-1].lower() for move in range(game.actions)]
        self.moves = {vertex: move for move, vertex in enumerate(self.vertices)}
        self.pass_move = self.moves["pass"]
