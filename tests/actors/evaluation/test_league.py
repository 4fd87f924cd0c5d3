"""The league's ratings, in a game whose true odds are known."""

import numpy as np
import pytest
import torch
from boards import game_of, tiny_algorithm
from harness import metrics
from torch import nn

from actors.evaluation import ratings
from actors.evaluation.elo import Fit
from actors.evaluation.matches import BatchedMatch, Side
from actors.evaluation.play import Ending, Results, Tally, finish
from actors.evaluation.ratings import League
from actors.evaluation.scoring import ScorerContext
from protocol.formats.checkpoint import Checkpoint, Counters
from protocol.formats.run_folder import RunFolder
from protocol.interfaces.policy import Decision
from protocol.messages import WeightsInfo
from protocol.process.role import RoleContext


class Always:
    """Plays one move of a game's two."""

    def __init__(self, move):
        self.move = move

    def act(self, situation, progress):
        return Decision(np.full(len(situation.first), self.move))


def test_a_batched_match_credits_each_side_from_both_seats():
    """In pig, a player who always holds never scores."""
    game, random = game_of("pig(winscore=6,horizon=200)"), np.random.default_rng(0)
    sides = (Side(Always(1), 1.0), Side(Always(1), 0.0))
    assert finish(BatchedMatch(game, 20, 0, 500, random).between(*sides)).tally == Tally(20, 0, 0)
    assert finish(BatchedMatch(game, 20, 0, 500, random).between(*sides[::-1])).tally == Tally(0, 0, 20)
    results = finish(BatchedMatch(game, 20, 0, 1, random).between(*sides))
    assert (results.tally, results.lengths.sum()) == (Tally(0, 20, 0, cut_off=20), 20)


def test_the_most_informative_match_is_at_the_weakest_link():
    fit = Fit([("b", "a", Tally(6, 0, 4)), ("c", "b", Tally(600, 0, 400)), ("d", "a", Tally(1, 0, 1))], "a")
    assert fit.most_informative([("c", "b"), ("d", "a"), ("b", "a")], 100, about="c") == 2


@pytest.fixture
def rate(tmp_path, monkeypatch):
    """Evaluates weights that are only a true Elo rating. League matches are drawn from the odds that these give."""
    algorithm = tiny_algorithm({"evaluation.league_games": 8192, "algorithm.evaluation_simulations": 0})
    algorithm.networks = lambda: nn.ModuleDict({"elo": nn.Linear(1, 1)})
    algorithm.policy = lambda networks, explore: networks["elo"].bias
    random = np.random.default_rng(0)

    def match_by_odds(match, *sides):
        one, other = (side.policy.item() * (1 - side.random_share) for side in sides)
        wins = int(random.binomial(match.count, 1 / (1 + 10 ** ((other - one) / 400))))
        yield False
        endings = [Ending([1, -1], 0)] * wins + [Ending([-1, 1], 0)] * (match.count - wins)
        return Results(endings, np.tile([0, 1], (match.count, 1)))

    monkeypatch.setattr(BatchedMatch, "between", match_by_odds)
    # Both play alike, so the match against MCTS is always even, and too short to matter.
    for name in ("policy_player", "rollout_player"):
        monkeypatch.setattr(ratings, name, lambda *_: lambda states: [state.legal_actions()[0] for state in states])
    networks, scorers, best = algorithm.networks(), [], [None]

    def rate(updates, elo, restart=False):
        if restart or not scorers:
            context, heartbeat = RoleContext(RunFolder(tmp_path), None, 0.0), type("Heartbeat", (), {"work": 0})
            scorers.append(
                League(algorithm, networks, ScorerContext(context, np.random.SeedSequence(0), heartbeat, lambda: 0))
            )
        nn.init.constant_(networks["elo"].bias, elo)
        result = finish(scorers[-1](updates, 2, best[0]))
        if result.beats_best:
            weights = {name: torch.clone(tensor) for name, tensor in networks.state_dict().items()}
            best[0] = Checkpoint(Counters(WeightsInfo(), updates, 0), weights)
        return result

    return rate


def test_ratings_are_within_their_intervals_across_a_leap_a_fall_and_a_restart(rate, tmp_path):
    for updates, (elo, is_best) in enumerate([(0, True), (900, True), (1100, True), (800, False), (1250, True)]):
        result = rate(updates, elo, restart=updates == 4)
        assert result.values["elo_interval"] <= 65
        assert (result.score, result.beats_best) == (pytest.approx(elo, abs=90), is_best)
    assert {row["random_share"] for row in metrics(tmp_path, "match")} >= {0, *ratings.BRIDGE_SHARES}


def test_a_long_run_stays_rated_after_its_pool_and_its_fit_are_thinned(rate, monkeypatch):
    monkeypatch.setattr(ratings, "POOL_SIZE", 6)
    monkeypatch.setattr(ratings, "RATED_PLAYERS", 10)
    results = [rate(updates, 30 * updates) for updates in range(30)]
    assert all(result.values["elo_interval"] <= 60 for result in results)
    assert results[-1].score == pytest.approx(870, abs=90)
