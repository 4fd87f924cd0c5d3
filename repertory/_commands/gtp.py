"""`repertory gtp`: a checkpoint as a Go or Othello engine, which speaks version 2 of the Go Text Protocol."""

import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np

from actors.evaluation.matches import decide
from actors.games.go import Go
from actors.games.gtp_names import COLOURS, GtpNames
from actors.games.othello import Othello
from protocol.devices import prepare_process
from protocol.interfaces.game import State
from repertory._api.loading import open_checkpoint

# OpenSpiel ends a game of Go at a limit of moves, and a controller knows of none. This one is out of a game's reach.
MOVES_PER_POINT = 10


class CommandError(Exception):
    """A command has failed. The message is the reply."""


def serve(run: Path, checkpoint: str | None, simulations: int | None) -> None:
    """Answer the commands on standard input, until `quit` or its end."""
    engine = Engine(run, checkpoint, simulations)
    for reply in engine.replies(line.decode("utf-8-sig", "replace") for line in sys.stdin.buffer):
        print(reply, end="\n\n", flush=True)


class Engine:
    """Keeps one game. Each of `commands` takes a command's arguments, and returns the reply's text, if it has any."""

    def __init__(self, run: Path, checkpoint: str | None, simulations: int | None) -> None:
        self._source = (run, checkpoint, simulations)
        experiment, self._networks, _ = open_checkpoint(*self._source)
        prepare_process(experiment.run.actors.threads)
        self._names = GtpNames(experiment.tasks[0])
        self._load_rules(self._names.komi)
        self._state = self._game.new_state()
        self._earlier: list[State] = []  # the state before each `play` and `genmove`
        self.commands: dict[str, Callable[..., str | None]] = {
            "protocol_version": lambda: "2",
            "name": lambda: "Repertory",
            "version": lambda: metadata.version("repertory"),
            "known_command": lambda name: str(name in self.commands).lower(),
            "list_commands": lambda: "\n".join(self.commands),
            "quit": lambda: None,
            "list_games": lambda: self._names.title,
            "set_game": self._set_game,
            "boardsize": self._boardsize,
            "clear_board": self._clear_board,
            "komi": self._komi,
            "play": self._play,
            "genmove": self._genmove,
            "undo": self._undo,
            "showboard": lambda: "".join(f"\n{line}" for line in str(self._state).splitlines() if line.strip()),
            "final_score": self._final_score,
            "time_settings": lambda main_time, period, stones: None,  # a move takes its simulations, whatever the time
            "time_left": lambda colour, time, stones: None,
        }

    def _load_rules(self, komi: float) -> None:
        changes: dict[str, Any] = {}
        if self._names.is_go:
            changes = {"env.kwargs.komi": komi, "env.kwargs.max_game_length": MOVES_PER_POINT * self._names.size**2}
        algorithm = open_checkpoint(*self._source, changes)[0].algorithm()
        assert algorithm.task.game
        self._game = algorithm.task.game
        self._policy = algorithm.policy(self._networks, None)
        self._current_komi = komi

    def replies(self, lines: Iterable[str]) -> Iterator[str]:
        """The reply to each line that holds a command, without the empty line that ends it."""
        for line in lines:
            words = re.sub(r"[\x00-\x08\x0a-\x1f\x7f]|#.*", "", line).split()
            if not words:
                continue
            number = words.pop(0) if words[0].isdecimal() else ""
            try:
                yield f"={number} {self._answer(*words or [''])}"
            except CommandError as error:
                yield f"?{number} {error}"
            if words == ["quit"]:
                return

    def _answer(self, name: str, *arguments: str) -> str:
        if name not in self.commands:
            raise CommandError("unknown command")
        if len(arguments) != len(signature(self.commands[name]).parameters):
            raise CommandError("syntax error")
        return self.commands[name](*arguments) or ""

    def _set_game(self, title: str) -> None:
        if title.lower() != self._names.title.lower():
            raise CommandError("unsupported game")

    def _boardsize(self, size: str) -> None:
        if _number(size) != self._names.size:
            raise CommandError("unacceptable size")
        self._clear_board()

    def _clear_board(self) -> None:
        self._state = self._game.new_state()
        self._earlier = []

    def _komi(self, text: str) -> None:
        komi = _number(text)
        if not self._names.is_go or komi == self._current_komi:
            return
        self._load_rules(komi)
        self._state = self._after(self._state.history())
        self._earlier = [self._after(state.history()) for state in self._earlier]
        if komi != self._names.komi:
            print(f"Warning: the network learned with a komi of {self._names.komi:g}, not {komi:g}", file=sys.stderr)

    def _play(self, colour: str, vertex: str) -> None:
        if not re.fullmatch(r"pass|[a-z]\d+", vertex.lower()):
            raise CommandError("syntax error")
        state = self._turn_of(colour)
        move = self._names.moves.get(vertex.lower())
        if move is None or not self._allowed(state, move):
            raise CommandError("illegal move")
        self._advance(state, move)

    def _genmove(self, colour: str) -> str:
        state = self._turn_of(colour)
        move = self._names.pass_move
        if not state.is_terminal():
            decision = decide(self._game, self._policy, [state])
            shares = decision.columns.get("policy", np.zeros((1, self._game.actions)))[0]
            preferred = [int(decision.action[0]), *np.argsort(-shares).tolist()]
            move = next(option for option in preferred if self._allowed(state, option))
        self._advance(state, move)
        return "pass" if move == self._names.pass_move else self._names.vertices[move].upper()

    def _turn_of(self, colour: str) -> State:
        """The game's state with this colour to move. The other one passes first, if it is its turn and it may."""
        players = {name: player for player, full in enumerate(COLOURS) for name in (full, full[0])}
        if colour.lower() not in players:
            raise CommandError("syntax error")
        pass_move = self._names.pass_move
        moves = self._state.history()
        if len(moves) % 2 != players[colour.lower()] and (self._names.is_go or not self._state.is_terminal()):
            if not self._allowed(self._state, pass_move):
                raise CommandError("illegal move")
            moves.append(pass_move)
        while moves[-2:] == [pass_move, pass_move]:  # play may go on in Go, as if they had not passed
            del moves[-2:]
        return self._after(moves)

    def _allowed(self, state: State, move: int) -> bool:
        """Whether the move is legal. OpenSpiel makes a draw of a repeated board in Go, which controllers forbid."""
        if state.is_terminal():
            return move == self._names.pass_move
        if move not in state.legal_actions():
            return False
        return not (self._names.is_go and move != self._names.pass_move and state.child(move).is_terminal())

    def _advance(self, state: State, move: int) -> None:
        self._earlier.append(self._state)
        self._state = state if state.is_terminal() else state.child(move)

    def _after(self, moves: list[int]) -> State:
        state = self._game.new_state()
        for move in moves:
            state.apply_action(move)
        return state

    def _undo(self) -> None:
        if not self._earlier:
            raise CommandError("cannot undo")
        self._state = self._earlier.pop()

    def _final_score(self) -> str:
        rules = (Go if self._names.is_go else Othello)(self._state.get_game())
        (margin,) = rules.margins(rules.adopt([self._state]))
        return f"{'B' if margin > 0 else 'W'}+{abs(margin):g}" if margin else "0"


def _number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise CommandError("syntax error")
    return number
