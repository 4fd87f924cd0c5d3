"""An outside Go or Othello engine as a player in a match: a child process that speaks the Go Text Protocol."""

import math
import os
import re
import selectors
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO

from actors.evaluation.matches import RESIGN, Player
from actors.games.gtp_names import COLOURS, GtpNames
from protocol.errors import InputError, RunError
from protocol.interfaces.game import State
from protocol.interfaces.task import Task

TIMEOUT_VARIABLE = "REPERTORY_GTP_TIMEOUT"
DEFAULT_TIMEOUT = 60.0  # seconds for one reply
MAX_TIMEOUT = 86_400.0
QUIT_SECONDS = 2.0
MAX_REPLY_BYTES = 100_000
# A reply starts a line with = for success or ? for failure, and ends with an empty line. A banner may come before it.
REPLY = re.compile(rb"^([=?])\d*(.*?)\n\n", re.MULTILINE | re.DOTALL)
CLEANUP = "kgs-genmove_cleanup"


@contextmanager
def engine_player(command: str, task: Task) -> Iterator[Player]:
    """Start the engine, and end it after the block. `command` is split as a shell would split it, but runs in none."""
    names = GtpNames(task)
    timeout = _timeout()
    with tempfile.TemporaryFile() as stderr, _started(command, stderr) as process:
        yield EnginePlayer(Connection(command, process, stderr, timeout), names)


def _timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE, DEFAULT_TIMEOUT)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= MAX_TIMEOUT:
        raise InputError(f"{TIMEOUT_VARIABLE} must be above 0 and at most {MAX_TIMEOUT:,.0f} seconds, not {text!r}")
    return seconds


@contextmanager
def _started(command: str, stderr: IO[bytes]) -> Iterator["subprocess.Popen[bytes]"]:
    try:
        words = shlex.split(command)
        if not words:
            raise ValueError("the command is empty")
        # In a session of its own, so that what a wrapper script has started can be ended with it.
        process = subprocess.Popen(
            [os.path.expanduser(words[0]), *words[1:]],  # noqa: PTH111 - Path would drop a leading ./
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        raise InputError(f"cannot start the engine {command!r}: {getattr(error, 'strerror', error)}") from None
    with process:
        try:
            yield process
            with suppress(subprocess.TimeoutExpired):
                process.communicate(b"quit\n", QUIT_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


class Connection:
    """Sends commands to an engine, and waits up to `timeout` seconds for each reply."""

    def __init__(self, command: str, process: "subprocess.Popen[bytes]", stderr: IO[bytes], timeout: float) -> None:
        assert process.stdin and process.stdout
        self.name = f"the engine {command!r}"
        self._process = process
        self._commands = process.stdin
        self._replies = process.stdout
        self._stderr = stderr
        self._timeout = timeout
        self._received = b""

    def ask(self, command: str) -> tuple[bool, str]:
        """Whether the command succeeded, and the text of the reply."""
        deadline = time.monotonic() + self._timeout
        with suppress(BrokenPipeError):  # reading then finds that it has ended
            self._commands.write(f"{command}\n".encode())
        while not (reply := REPLY.search(self._received)):
            self._receive(command, deadline)
        self._received = self._received[reply.end() :]
        return reply[1] == b"=", reply[2].decode(errors="replace").strip()

    def _receive(self, command: str, deadline: float) -> None:
        with selectors.PollSelector() as selector:
            selector.register(self._replies, selectors.EVENT_READ)
            if time.monotonic() > deadline or not selector.select(deadline - time.monotonic()):
                raise RunError(
                    f"{self.name} stalled: it did not answer {command!r} within {self._timeout:g} s. "
                    f"Check that it speaks GTP (GNU Go needs --mode gtp), or raise {TIMEOUT_VARIABLE}"
                )
        data = self._replies.read(MAX_REPLY_BYTES)
        if not data:
            raise RunError(f"{self.name} ended before it answered {command!r}{self._last_words()}")
        self._received += data.replace(b"\r", b"")
        if len(self._received) > MAX_REPLY_BYTES:
            raise RunError(f"{self.name} does not speak GTP: it answered {command!r} with {self._received[:40]!r}...")

    def _last_words(self) -> str:
        """The exit code of an engine that has closed its output, and the last line that it printed."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(QUIT_SECONDS)
        code = "" if self._process.returncode is None else f", with exit code {self._process.returncode}"
        self._stderr.seek(max(0, self._stderr.seek(0, os.SEEK_END) - 300))
        lines = (self._stderr.read() or self._received[-300:]).decode(errors="replace").strip().splitlines()
        return f"{code}. It said {lines[-1]!r}" if lines else code


class EnginePlayer:
    """Asks an engine for moves. It sets up each position anew, so that one engine serves all the games of a match."""

    def __init__(self, connection: Connection, names: GtpNames) -> None:
        self._connection = connection
        self._names = names
        lists_games, games = connection.ask("list_games")
        if lists_games:
            if names.title not in games.split():
                raise InputError(f"{connection.name} plays {games!r}, and the run learned {names.title}")
            self._set_up(f"set_game {names.title}")
        self._set_up(f"boardsize {names.size}")
        self._set_up("clear_board")
        if names.is_go:
            self._set_up(f"komi {names.komi:g}")
        elif connection.ask("play black a1")[0]:
            raise InputError(f"{connection.name} does not play Othello: it allows a1 as the first move")
        self._cleans_up = names.is_go and connection.ask(f"known_command {CLEANUP}") == (True, "true")

    def _set_up(self, command: str) -> None:
        succeeded, text = self._connection.ask(command)
        if not succeeded:
            raise InputError(f"{self._connection.name} refused {command!r}: {text!r}")

    def __call__(self, states: Sequence[State]) -> list[int]:
        return [self._move(state) for state in states]

    def _move(self, state: State) -> int:
        pass_move = self._names.pass_move
        if not self._names.is_go and state.legal_actions() == [pass_move]:
            return pass_move
        move = self._generate("genmove", state)
        if move == pass_move and self._cleans_up:
            # Every stone on the board counts as alive, so the engine must capture those that it takes for dead.
            return self._generate(CLEANUP, state)
        return move

    def _generate(self, command: str, state: State) -> int:
        self._set_position(state)
        command = f"{command} {COLOURS[state.current_player()]}"
        vertex = self._require(command, state).lower()
        if vertex == "resign":
            return RESIGN
        move = self._names.moves.get(vertex)
        if move is None or move not in state.legal_actions():
            raise RunError(f"{self._connection.name} played the illegal move {vertex[:40]!r}{self._after(state)}")
        return move

    def _set_position(self, state: State) -> None:
        self._require("clear_board", state)
        for ply, move in enumerate(state.history()):
            command = f"play {COLOURS[ply % 2]} {self._names.vertices[move]}"
            if move == self._names.pass_move and not self._names.is_go:
                self._connection.ask(command)  # some Othello engines need a forced pass, and others refuse it
            else:
                self._require(command, state)

    def _require(self, command: str, state: State) -> str:
        succeeded, text = self._connection.ask(command)
        if not succeeded:
            raise RunError(f"{self._connection.name} refused {command!r} with {text!r}{self._after(state)}")
        return text

    def _after(self, state: State) -> str:
        moves = " ".join(self._names.vertices[move] for move in state.history())
        return f", in the game {moves}" if moves else ", at the start of a game"
