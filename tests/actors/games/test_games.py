import tracemalloc
from itertools import product

import numpy as np
import pyspiel
import pytest
from boards import Endless, after, game_of, train_tiny
from hypothesis import given
from hypothesis import strategies as st

from actors.chunker import EpisodeChunker
from actors.environments.boards import Boards
from actors.games.checks import check_rules
from actors.games.in_a_row import InARow
from protocol.errors import InputError
from protocol.interfaces.game import OVER
from protocol.messages import Episode
from protocol.settings import EnvSettings

COMPILED = ["tic_tac_toe", "connect_four", "connect_four(rows=4,columns=9,x_in_row=3)"]
CHOICES = st.lists(st.integers(0, 8), min_size=42, max_size=42)


def boards_of(name, count=1, max_moves=500, opening_moves=0, **kwargs):
    boards = Boards(game_of(name, **kwargs), count, max_moves, opening_moves)
    boards.reset(np.random.SeedSequence(0))
    return boards


def short_of_a_line(own, other, lack):
    """The empty cells of lines in which `own` lacks `lack` stones and `other` has none, found by brute force."""
    marked, length = np.zeros_like(own), 4 if own.shape == (6, 7) else 3
    for (row, column), (down, right) in product(np.ndindex(own.shape), [(0, 1), (1, 0), (1, 1), (1, -1)]):
        line = [(row + step * down, column + step * right) for step in range(length)]
        if line[-1][0] < own.shape[0] and 0 <= line[-1][1] < own.shape[1]:
            empty = [cell for cell in line if not own[cell]]
            if len(empty) == lack and not any(other[cell] for cell in empty):
                marked[tuple(zip(*empty, strict=True))] = 1
    return marked


@pytest.mark.parametrize("name", COMPILED)
@given(CHOICES)
def test_compiled_rules_equal_openspiels(name, choices):
    game = game_of(name)
    assert isinstance(game, InARow)
    ours, theirs = game.initial(1), pyspiel.load_game(name).new_initial_state()
    for choice in choices:
        seen, legal, mover = game.inspect(ours), theirs.legal_actions(), theirs.current_player()
        assert (seen.mover[0], seen.moves.tolist(), seen.score[0]) == (mover, legal, 0)
        planes = np.reshape(theirs.observation_tensor(), (3, *game.frame.shape[:2]))
        x, o, _ = planes[::-1] if name == "tic_tac_toe" else planes
        own, other = (o, x) if mover else (x, o)
        playable = [np.abs(np.subtract(theirs.child(move).observation_tensor(0), planes.ravel())) for move in legal]
        expected = [
            own,
            other,
            *(short_of_a_line(*pair, lack) for lack in (1, 2) for pair in ((own, other), (other, own))),
            sum(playable).reshape(planes.shape).max(0),
            np.full_like(x, mover),
        ]
        assert (seen.observation[0] == np.stack(expected, -1)).all()
        move = legal[choice % len(legal)]
        ours, theirs = game.play(ours, np.array([move])), theirs.child(move)
        assert (game.adopt([theirs]) == ours).all()
        if theirs.is_terminal():
            break
    seen = game.inspect(ours)
    assert (seen.mover[0], seen.counts[0], seen.score[0]) == (OVER, 0, theirs.returns()[0])


@pytest.mark.parametrize(("name", "count"), [("tic_tac_toe", 8), ("connect_four", 2)])
@given(CHOICES)
def test_a_symmetry_of_the_moves_gives_that_symmetry_of_the_game(name, count, choices):
    game = game_of(name)
    features, actions = game.symmetries.features, game.symmetries.actions
    assert len(np.unique(features, axis=0)) == count
    states = game.initial(count)  # the first symmetry is the identity
    for choice in choices:
        seen = game.inspect(states)
        flat = seen.observation.reshape(count, -1)
        assert (flat == flat[0][features]).all()
        assert len(set(seen.score)) == len(set(seen.mover)) == 1
        if seen.mover[0] == OVER:
            break
        states = game.play(states, (actions == seen.moves[choice % seen.counts[0]]).argmax(1))


@pytest.mark.parametrize("name", ["othello", "oware", "backgammon", "2048", "dots_and_boxes"])
def test_observations_are_openspiels_with_the_mover_added(name):
    boards, random = boards_of(name, 4, openspiel_planes=True), np.random.default_rng(0)
    for _ in range(5):
        boards.step(boards.situation.random_actions(random, boards.actions))
    for state, frame in zip(boards.situation.states, boards.situation.observation[:, 0], strict=True):
        assert np.moveaxis(frame[..., :-1], -1, 0).ravel().tolist() == state.observation_tensor()
        assert (frame[..., -1] == state.current_player()).all()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("kuhn_poker", "hidden information"),
        ("goofspiel", "simultaneous moves"),
        ("pig(players=3)", "3 players"),
        ("stones_and_gems", "future random draws"),
        ("conect_four", "Did you mean 'connect_four'"),
        ("pig(winscor=3)", "Did you mean 'winscore'"),
        ("pig(winscore=many)", "Wrong type"),
        ("pig(", "bracket"),
    ],
)
def test_an_unsupported_game_is_refused_with_the_reason(name, cause):
    with pytest.raises(InputError, match=cause):
        game_of(name)


def test_parameters_may_be_spaced_or_given_as_kwargs():
    assert game_of("breakthrough(rows=6, columns=5)").frame == game_of("breakthrough", rows=6, columns=5).frame
    assert game_of("breakthrough(rows=6, columns=5)").frame.shape == (6, 5, 4)


def test_a_rows_discount_is_negative_only_where_the_mover_changes():
    boards = boards_of("mancala")
    assert [boards.step(np.array([move]))["discount"][0] for move in (3, 1, 8)] == [1, -1, -1]  # 3 ends in the store


def test_chance_has_no_row_and_falls_by_its_probabilities():
    boards = boards_of("boards:Gamble", 4000)
    row = boards.step(np.ones(4000, np.int64))
    assert row["reward"].mean() == pytest.approx(0.8, abs=0.03)
    assert boards.step(np.zeros(4000, np.int64))["last"].all()


def test_the_move_limit_truncates_a_game_that_cycles():
    boards = boards_of("boards:Endless", max_moves=3)
    rows = [boards.step(np.zeros(1, np.int64)) for _ in range(5)]
    assert [(row["discount"][0], row["last"][0]) for row in rows] == [(-1, 0), (-1, 0), (-1, 0), (0, 1), (-1, 0)]


class Long(Endless):
    """Player 0 wins after 700 moves."""

    def is_terminal(self):
        return self.moves[0] == 700

    def returns(self):
        return [1, -1]


@pytest.mark.parametrize(("max_moves", "length", "score"), [(EnvSettings().max_moves, 700, 1), (500, 500, 0)])
def test_a_long_game_is_played_to_its_end_by_default_and_a_cut_one_is_reported(max_moves, length, score):
    boards = boards_of(f"{__name__}:Long", max_moves=max_moves)
    while not boards.ended[0]:
        boards.step(np.zeros(1, np.int64))
    assert boards.episodes() == [Episode(score, length, {"reached_max_moves": 1 - score})]


@pytest.mark.parametrize("size", [1, 4096], ids=["plain", "compressed"])
def test_a_game_too_long_for_one_chunk_is_stored_in_pieces_that_bootstrap(size):
    chunker, pieces = EpisodeChunker(3, pieces=True), []
    for step in range(8):
        row = {name: np.array([1.0]) for name in ("action", "reward", "discount")}
        chunker.append(row | {"observation": np.full((1, size), step), "last": np.array([step == 7])})
        while chunker.full:
            pieces.append(chunker.take())
    assert [piece.rows["observation"][:, -1].tolist() for piece in pieces] == [[0, 1, 2, 3], [3, 4, 5, 6], [6, 7]]
    assert [piece.item.tolist() for piece in pieces] == [[1, 1, 1, 0], [1, 1, 1, 0], [1, 0]]
    assert [piece.rows["discount"].tolist() for piece in pieces[:2]] == [[1, 1, 1, 0]] * 2


def test_one_long_game_takes_little_memory_in_an_actor():
    chunker = EpisodeChunker(2000)
    tracemalloc.start()
    for step in range(600):  # 200 MB, if each of the 16 games had room for as many plain rows
        chunker.append({"observation": np.zeros((16, 5000), np.float32), "last": np.arange(16) * (step % 10 == 9) > 0})
        while chunker.full:
            chunker.take()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


@pytest.mark.parametrize("preset", ["alphazero", "muzero-tic-tac-toe"])
def test_a_game_longer_than_the_table_trains(tmp_path, preset):
    changes = {"env.id": f"{__name__}:Long", "replay.capacity": 200, "actors.environments": 1, "stop.updates": 2}
    assert train_tiny(tmp_path, changes, preset).status()["env_steps"] % 200 == 0


def test_a_game_that_reads_its_parameters_late_takes_its_own_states():
    assert "kept the rules" in check_rules(game_of("mnk"), 0, 20)


def test_random_openings_vary_and_never_end_the_game():
    situation = boards_of("tic_tac_toe", 500, opening_moves=9).situation
    assert set(situation.legal.sum(1)) == set(range(1, 10))


def test_whole_episodes_are_cut_as_they_end_and_large_ones_are_divided(monkeypatch):
    monkeypatch.setattr("actors.chunker.MESSAGE_BYTES", 40)
    chunker, messages = EpisodeChunker(1000), []
    for step in range(10):
        chunker.append({"n": step + np.array([0, 100, 200]), "last": (step + 1) % np.array([3, 5, 5]) == 0})
        while chunker.full:
            chunks = chunker.take()
            assert chunks.items == len(chunks.rows["n"]) - 1
            messages.append((chunks.rows["n"][0], *chunks.lengths))
    assert messages == [(0, 3), (100, 5), (200, 5), (3, 3), (6, 3), (105, 5), (205, 5)]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("player", "current_player"),
        ("stuck", "no move is legal"),
        ("range", "from 0 to 1"),
        ("luck", "two different results"),
        ("sum", "sum is not 0"),
        ("large", "max_return"),
        ("shape", "has shape"),
        ("nan", "not finite"),
        ("alias", "changes the original"),
    ],
)
def test_the_rules_check_names_a_broken_rule(fault, cause):
    with pytest.raises(InputError, match=cause):
        check_rules(game_of("boards:Endless", fault=fault), 10)


def test_a_state_of_another_game_is_refused():
    with pytest.raises(InputError, match="not of tic_tac_toe"):
        game_of("connect_four").adopt([after(game_of("tic_tac_toe"), [])])
