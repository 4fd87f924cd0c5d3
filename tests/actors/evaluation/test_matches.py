"""Matches in board games, and the Elo ratings that they give."""

import numpy as np
import pytest
from boards import Endless, game_of, tiny_algorithm

from actors.evaluation.elo import Fit, match_rating
from actors.evaluation.matches import RESIGN, BatchedMatch, Match, Side, policy_player, rollout_player
from actors.evaluation.play import Tally, finish
from actors.evaluation.scoring import exploring
from protocol.settings import EnvSettings


def first_legal(states):
    return [state.legal_actions()[0] for state in states]


class Long(Endless):
    """Player 0 wins after 700 moves."""

    def is_terminal(self):
        return self.moves[0] == 700

    def returns(self):
        return [1, -1]


@pytest.mark.parametrize(
    ("max_moves", "length", "expected"), [(EnvSettings().max_moves, 700, Tally(1, 0, 1)), (500, 500, Tally(0, 2, 0, 2))]
)
def test_a_long_game_is_played_to_its_end_by_default_and_a_cut_one_is_reported(max_moves, length, expected):
    game, random = game_of(f"{__name__}:Long"), np.random.default_rng(0)
    for kind, player in ((Match, first_legal), (BatchedMatch, Side(None, 1))):
        results = finish(kind(game, 2, 0, max_moves, random).between(player, player))
        assert (results.tally, results.lengths.tolist()) == (expected, [length, length])


def test_two_deterministic_players_play_forty_games_not_two():
    match = Match(game_of("connect_four"), 40, 2, 500, np.random.default_rng(0))
    results = finish(match.between(first_legal, first_legal))
    assert len({tuple(state.history()) for state in match.states}) == 20
    assert np.array_equal(results.scores[::2], -results.scores[1::2])  # each opening from both sides
    assert results.tally.wins == results.tally.losses > 0


def test_a_player_that_resigns_loses_from_either_seat():
    match = Match(game_of("connect_four"), 2, 0, 500, np.random.default_rng(0))
    results = finish(match.between(first_legal, lambda states: [RESIGN] * len(states)))
    assert (results.scores.tolist(), results.lengths.tolist(), match.resigned) == ([1, 1], [1, 0], 2)


@pytest.mark.parametrize("name", ["connect_four", "pig(winscore=10,horizon=200)"])
def test_the_rollout_search_beats_a_player_that_does_not_look(name):
    """In pig, the last move is to stop, so that player never scores."""
    game, random = game_of(name), np.random.default_rng(0)
    players = rollout_player(game, 100, random), lambda states: [state.legal_actions()[-1] for state in states]
    assert finish(Match(game, 10, 2, 500, random).between(*players)).tally.wins >= 9


def test_a_search_that_samples_plays_a_match_whose_games_differ_in_length():
    algorithm = tiny_algorithm({"algorithm.simulations": 2})
    player = policy_player(algorithm.game, algorithm.policy(algorithm.networks().eval(), exploring(0)))
    results = finish(Match(algorithm.game, 8, 2, 500, np.random.default_rng(0)).between(player, first_legal))
    assert results.tally.games == 8
    assert len(set(results.lengths)) > 1


def test_a_match_of_a_game_that_cycles_ends_in_draws():
    game, random = game_of("boards:Endless"), np.random.default_rng(0)
    results = finish(Match(game, 2, 0, 2, random).between(rollout_player(game, 2, random), first_legal))
    assert results.tally == Tally(0, 2, 0, 2)


def test_elo_follows_the_odds_through_a_chain_of_matches():
    """With the added draw, each match is 300 to 100: 191 Elo, with a standard error of 20."""
    result = Tally(299, 1, 99)
    fit = Fit([("b", "a", result), ("c", "b", result)], "a")
    assert fit.rating("b") == pytest.approx((190.85, 1.96 * 173.72 / 75**0.5), abs=0.1)
    assert fit.rating("c") == pytest.approx((381.7, 1.96 * 173.72 / 37.5**0.5), abs=0.1)
    assert match_rating(Tally(10, 0, 0))["elo"] == pytest.approx(400 * np.log10(21))
