"""The compiled rules of Othello and Go, beside OpenSpiel's."""

import numpy as np
import pyspiel
import pytest
from boards import after

from actors.environments.registry import find_game
from actors.games import go, othello
from actors.games.openspiel import OpenSpielGame
from protocol.interfaces.game import OVER
from protocol.settings import EnvSettings


def compiled(name):
    return find_game(EnvSettings(id=f"openspiel:{name}"))


def random_games(game, count):
    """At each ply of random games: our states and OpenSpiel's, played side by side until each game is over."""
    random = np.random.default_rng(0)
    ours, theirs = game.initial(count), [game.new_state() for _ in range(count)]
    while True:
        yield ours, theirs
        playing = [not state.is_terminal() for state in theirs]
        if not any(playing):
            return
        theirs = [state for state in theirs if not state.is_terminal()]
        moves = np.array([random.choice(state.legal_actions()) for state in theirs])
        ours, theirs = game.play(ours[playing], moves), list(map(pyspiel.State.child, theirs, moves.tolist()))


@pytest.mark.parametrize(
    ("name", "count", "results"),
    [
        ("othello", 60, {-1, 0, 1}),
        ("go(board_size=3,komi=0.5,max_game_length=60)", 200, {-1, 0, 1}),  # a draw is a repeated board
        ("go(board_size=4,komi=2.0)", 100, {-1, 0, 1}),
        ("go(board_size=7,max_game_length=200)", 30, {-1, 1}),
        ("go(handicap=3,max_game_length=30,komi=0.0)", 3, set()),
    ],
)
def test_the_rules_equal_openspiels_in_random_games(name, count, results):
    game = compiled(name)
    plain = OpenSpielGame(pyspiel.load_game(name))
    scores = set()
    for ours, theirs in random_games(game, count):
        seen, expected = game.inspect(ours), plain.inspect(plain.adopt(theirs))
        for field in ("mover", "score", "counts", "moves", "chances"):
            assert np.array_equal(getattr(seen, field), getattr(expected, field)), field
        if name == "othello":
            stones = expected.observation[..., 1:3]
        else:
            stones = np.where(
                seen.mover[:, None, None, None], *(expected.observation[..., p] for p in ([1, 0], [0, 1]))
            )
        assert np.array_equal(seen.observation[..., :2], stones)
        playing = seen.mover != OVER
        assert np.array_equal(game.adopt(theirs)[playing], ours[playing])
        assert np.array_equal(game.inspect(game.adopt(theirs)).score, seen.score)
        scores |= set(seen.score[~playing])
    assert scores >= results


@pytest.mark.parametrize(("name", "kept"), [("othello", [0, 2, 5, 7]), ("go(board_size=5)", list(range(8)))])
def test_a_symmetry_of_the_moves_gives_that_symmetry_of_the_game(name, kept):
    """Only half of the symmetries keep Othello's starting position. The others swap its colours."""
    game, random = compiled(name), np.random.default_rng(0)
    features, actions = game.symmetries.features, game.symmetries.actions
    assert len(np.unique(features, axis=0)) == 8
    for _ in range(5):
        states = game.initial(8)
        swapped = np.setdiff1d(range(8), kept)
        states[swapped, :2] = states[swapped, 1::-1]
        while (seen := game.inspect(states)).mover[0] != OVER:
            flat, legal = seen.observation.reshape(8, -1), seen.legal(game.actions)
            assert (flat == flat[0][features]).all() and (legal == legal[0][actions]).all()
            states = game.play(states, (actions == random.choice(seen.moves[: seen.counts[0]])).argmax(1))
        assert len(set(seen.score)) == len(set(seen.mover)) == 1


def test_a_disc_that_is_marked_stable_is_never_flipped():
    game, random = compiled("othello"), np.random.default_rng(0)
    states, stable = game.initial(50), np.zeros((50, 8, 8, 2), bool)
    for _ in range(58):
        seen = game.inspect(states)
        playing = seen.mover != OVER
        planes = seen.observation[playing]
        assert (planes[..., :2] >= stable[playing]).all()
        stable = planes[..., [othello.STABLE + 1, othello.STABLE]]  # as the next player will see them
        assert (stable[:, ::7, ::7, ::-1] == planes[:, ::7, ::7, :2]).all()  # a corner always is
        legal = seen.legal(game.actions)[playing]
        states = game.play(states[playing], (random.random(legal.shape) + legal).argmax(1))
    assert stable[:, 1:-1, 1:-1].any()


def test_the_planes_of_go_after_a_ko_is_taken():
    """Black has just captured at b1 by playing a1, and leads by four points to one.

    . . .
    O X .
    X . X
    """
    game = compiled("go(board_size=3,komi=0.5)")
    state = after(game, [4, 3, 2, 1, 0])
    assert game.inspect(game.adopt([state])).moves.tolist() == state.legal_actions() == [5, 6, 7, 8, 9]
    planes = game.inspect(game.adopt([state])).observation[0].reshape(9, -1)
    marked = [np.flatnonzero(plane).tolist() for plane in planes.T]
    assert marked[go.STONES : go.LIBERTIES] == [[3], [0, 2, 4], [], [1]]
    assert marked[go.LIBERTIES : go.PLAYABLE] == [[0, 3], [2], [4]]
    assert planes[0, go.AHEAD :].tolist() == [False, False, True, True]


@pytest.mark.parametrize(("name", "moves"), [("othello", [0]), ("othello", [64]), ("go(board_size=3)", [1, 8, 3, 0])])
def test_an_illegal_move_is_refused(name, moves):
    game = compiled(name)
    with pytest.raises(ValueError, match="illegal"):
        game.play(game.adopt([after(game, moves[:-1])]), np.array(moves[-1:]))


def test_a_position_that_an_sgf_file_set_up_keeps_its_stones():
    ((_, state),) = pyspiel.go.load_games_from_sgf_string("(;GM[1]SZ[7]KM[7.5]AB[aa][bb]AW[cc])")
    game = go.Go(state.get_game())
    seen = game.inspect(game.adopt([state]))
    assert (seen.observation[..., :2].sum(), seen.moves.tolist()) == (3, state.legal_actions())


@pytest.mark.parametrize(("name", "planes"), [("othello", 4), ("go(board_size=7)", 5)])
def test_the_kwargs_can_ask_for_openspiels_planes(name, planes):
    game = find_game(EnvSettings(id=f"openspiel:{name}", kwargs={"openspiel_planes": True}))
    assert (game.frame.dtype, game.frame.shape[-1], game.symmetries) == ("float32", planes, None)
