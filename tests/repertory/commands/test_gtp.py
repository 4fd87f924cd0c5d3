"""`repertory gtp`, and `eval --against gtp:COMMAND` with Debian's engines and with one that misbehaves."""

import os
import shlex
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from boards import TINY, after, tiny_algorithm
from harness import COMMAND, ROOT

import repertory
from actors.evaluation.gtp_engine import engine_player
from actors.evaluation.matches import Match
from actors.evaluation.play import finish
from protocol.errors import InputError, RunError
from repertory._commands.gtp import Engine

pytestmark = pytest.mark.slow

GNU_GO = "/usr/games/gnugo --mode gtp --level 1 --seed 1"
RHINO = "/usr/games/gtp-rhino --level 1"
SCRIPTED = shlex.join([sys.executable, str(ROOT / "tests/support/scripted_engine.py")])
needs_engines = pytest.mark.skipif(
    not (os.environ.get("CI") or all(Path(engine.split()[0]).exists() for engine in (GNU_GO, RHINO))),
    reason="needs Debian's gnugo and grhino",
)


def task_of(name):
    return tiny_algorithm({"env.id": f"openspiel:{name}"}).task


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    settings = TINY | {"stop.updates": 1, "algorithm.simulations": 1, "actors.environments": 2}
    return {
        name: repertory.train(
            f"alphazero-{name}",
            out=tmp_path_factory.mktemp(name) / "run",
            settings=settings | {"env.id": game},
            serial=True,
        ).path
        for name, game in {"go": "openspiel:go(board_size=5,komi=0.5)", "othello": "openspiel:othello"}.items()
    }


def replies(engine, *lines):
    return [reply.rstrip() for reply in engine.replies(lines)]


@needs_engines
def test_rhino_beats_random_play_through_forced_passes():
    task, random = task_of("othello"), np.random.default_rng(0)
    with engine_player(RHINO, task) as engine:
        players = (lambda states: [random.choice(state.legal_actions()) for state in states], engine)
        match = Match(task.game, 4, 4, 500, random)
        assert finish(match.between(*players)).tally.losses == 4
    assert any(64 in state.history()[:-1] for state in match.states)


@needs_engines
def test_gnu_go_captures_a_dead_stone_before_it_passes():
    """Black has a wall on the c and d files of a 5x5 board, and White a lone stone at a3."""
    task = task_of("go(board_size=5,komi=20.5)")
    state = after(task.game, [2, 10, *(move for point in (7, 12, 17, 22, 13, 14) for move in (point, 25))])
    with engine_player(f"{GNU_GO} --never-resign", task) as engine:
        while not state.is_terminal():
            state.apply_action(25 if state.current_player() else engine([state])[0])
    assert state.returns() == [1, -1]  # Black needs the whole board


@needs_engines
@pytest.mark.parametrize(
    ("name", "command", "cause"),
    [
        ("go(board_size=5)", RHINO, "plays 'Othello', and the run learned Go"),
        ("othello", GNU_GO, "does not play Othello"),
        ("hex", GNU_GO, "GTP is for openspiel:go and openspiel:othello"),
        ("othello", "no-such-engine", "cannot start the engine 'no-such-engine': No such file"),
        ("othello", " ", "the command is empty"),
    ],
)
def test_an_engine_that_cannot_play_the_game_is_refused(name, command, cause):
    with pytest.raises(InputError, match=cause), engine_player(command, task_of(name)):
        pass


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ("die", "ended before it answered 'genmove white', with exit code 1. It said 'out of memory'"),
        ("stall", "stalled: it did not answer 'genmove white' within 3 s"),
        ("refuse", "refused 'genmove white' with 'no network'"),
        ("A1", "illegal move 'a1', in the game a1"),
        ("Z9", "illegal move 'z9'"),
    ],
)
def test_an_engines_fault_is_named_and_its_process_ended(answer, cause, monkeypatch):
    if answer == "stall":
        monkeypatch.setenv("REPERTORY_GTP_TIMEOUT", "3")
    task, children = task_of("go(board_size=5)"), psutil.Process().children()
    with pytest.raises(RunError, match=cause), engine_player(f"{SCRIPTED} {answer}", task) as engine:
        engine([after(task.game, [0])])
    assert set(psutil.Process().children()) <= set(children)


def test_a_resignation_is_a_win(runs):
    result = repertory.evaluate(runs["go"], 4, against=f"gtp:{SCRIPTED} resign")
    assert [result[key] for key in ("wins", "resigned", "cut_off", "mean_return")] == [4, 4, 0, 1]


def test_a_run_is_level_with_itself_behind_the_gtp_command(runs):
    command = shlex.join([*map(str, COMMAND), "gtp", str(runs["othello"]), "--simulations", "0"])
    result = repertory.evaluate(runs["othello"], 4, against=f"gtp:{command}", simulations=0)
    assert result["wins"] == result["losses"] > 0


def test_the_engine_keeps_to_the_protocol(runs):
    engine = Engine(runs["go"], "latest", 0)
    lines = ["7 protocol_version\r\n", "# a comment\n", "\n", "known_command\tplay # why", "8 fly", "play b", "9"]
    assert replies(engine, *lines) == ["=7 2", "= true", "?8 unknown command", "? syntax error", "?9 unknown command"]
    assert replies(engine, "boardsize 19", "komi nan", "undo", "play b f1", "quit", "name") == [
        *("? unacceptable size", "? syntax error", "? cannot undo", "? illegal move", "=")
    ]


def test_go_goes_on_after_passes_and_moves_out_of_turn_and_is_scored_with_the_given_komi(runs):
    engine = Engine(runs["go"], "latest", 4)
    moves = ["play B c3", "play b C2", "play w pass", "play b PASS", "play white a1"]
    assert replies(engine, *moves, "play b a1", "final_score")[-3:] == ["=", "? illegal move", "= B+0.5"]
    assert replies(engine, "komi 6", "final_score", "undo", "final_score")[1::2] == ["= W+5", "= B+19"]


def test_othello_needs_no_word_of_a_forced_pass(runs):
    """After these eight moves, Black has none."""
    engine = Engine(runs["othello"], "latest", 0)
    moves = [
        f"play {'bw'[ply % 2]} {cell}" for ply, cell in enumerate(["d3", "c3", "b3", "b2", "f5", "a3", "a1", "c1"])
    ]
    assert replies(engine, "play w d3", "play b pass") == ["? illegal move"] * 2
    assert replies(engine, *moves, "genmove b", "undo", "play w e3") == ["="] * 8 + ["= pass", "=", "="]
