"""Rates a two-player game's weights by many quick games against earlier ones, with the networks alone."""

from collections import Counter
from collections.abc import Generator
from copy import copy
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from torch import nn

from actors.evaluation.batched_match import Side, batched_match
from actors.evaluation.elo import Fit, Name
from actors.evaluation.ladder import BUDGETS, comparable_matches
from actors.evaluation.match import Match, Tally, policy_player, rollout_player
from actors.evaluation.scorers import EvalResult
from protocol.algorithm import Algorithm
from protocol.formats.checkpoint import Checkpoint, Tensors, load_into
from protocol.formats.metrics import Row
from protocol.game import Game
from protocol.meters import Heartbeat
from protocol.role import RoleContext
from protocol.settings import Section

MATCH_GAMES = 128
TARGET_INTERVAL = 60.0  # an evaluation ends once the 95% interval of its rating is within this many Elo
MIN_OPENING_MOVES = 2
# A match that one side wins by this share of the points says little, so weakened copies of the winner bridge the gap.
LOPSIDED_SHARE = 0.9
BRIDGE_SHARES = (0.4, 0.15)  # their shares of random moves
POOL_SIZE = 24  # the players whose weights stay in memory
RATED_PLAYERS = 100  # the players whose matches stay in the fit


class Entrant(NamedTuple):
    """A player of the league: the weights after so many updates, with a share of random moves."""

    updates: int
    random_share: float = 0.0


RANDOM = Entrant(0, 1.0)  # rated 0 Elo
MCTS = ("mcts", BUDGETS[0])


def without_search(algorithm: Algorithm[Section]) -> Algorithm[Section]:
    """The algorithm with `evaluation_simulations = 0`, if it has that setting."""
    bare = copy(algorithm)
    if hasattr(algorithm.settings, "evaluation_simulations"):
        bare.settings = replace(algorithm.settings, evaluation_simulations=0)
    return bare


class League:
    """The scorer of a two-player game under `evaluation.league_games`. Its score is an Elo rating above random play.

    Each match is recorded in metrics.jsonl, so the ratings survive a restart. The pool then starts again from `best`.
    """

    def __init__(
        self,
        algorithm: Algorithm[Section],
        game: Game,
        networks: nn.ModuleDict,
        role_context: RoleContext,
        seed: np.random.SeedSequence,
        heartbeat: Heartbeat,
    ) -> None:
        self._run = algorithm.run
        self._game = game
        self._networks = networks  # the evaluator loads the weights to assess in these
        self._role_context = role_context
        self._heartbeat = heartbeat
        self._random = np.random.default_rng(seed)
        self._match_pairs = min(MATCH_GAMES, self._run.evaluation.league_games + 1) // 2
        # For each side of a match, networks that take its player's weights, and their policy.
        self._seats = [algorithm.networks().eval().requires_grad_(False) for _ in range(2)]
        self._policies = [without_search(algorithm).policy(seat, None) for seat in self._seats]
        self._pool: dict[Entrant, Tensors] = {RANDOM: {}}
        self._tallies: dict[tuple[Name, Name], Tally] = {}  # the sum of each pair's matches
        for row in comparable_matches(role_context.folder):
            if "random_share" in row:
                self._remember(row)

    def assess(self, updates: int, games: int, best: Checkpoint | None) -> Generator[bool, None, EvalResult]:
        """Play `games` against MCTS, then `best`, then whichever matches of the pool say most about the new rating."""
        new = Entrant(updates)
        rival = Entrant(best.counters.updates) if best and best.counters.updates != updates else RANDOM
        if best and rival != RANDOM:
            self._pool[rival] = best.networks
        self._pool[new] = {name: tensor.clone() for name, tensor in self._networks.state_dict().items()}
        match = yield from self._play_mcts(new, games)
        values = {**match.summary(), "opponent_simulations": MCTS[1]}
        texts = [f"against MCTS {MCTS[1]}: {match.tally}"]

        tally = yield from self._play(new, rival)
        if rival != RANDOM:
            texts.append(f"against the best so far ({rival.updates:,} updates): {tally}")
            values["win_rate_against_best"] = tally.wins / tally.games
        bridges = [Entrant(updates, share) for share in BRIDGE_SHARES]
        planned = list(pairwise([rival, *bridges, new])) if tally.points > LOPSIDED_SHARE * tally.games else []
        played = tally.games
        fit = self._fit()
        while played < self._run.evaluation.league_games and fit.rating(new)[1] > TARGET_INTERVAL:
            if planned:
                pair = planned.pop(0)
                self._pool[pair[1]] = self._pool[new]
            else:
                pair = self._most_informative(fit, new)
            played += (yield from self._play(*pair)).games
            fit = self._fit()

        elo, interval = fit.rating(new)
        beats_best = rival == RANDOM or elo >= fit.rating(rival)[0]
        self._thin_pool(fit)
        values |= {"elo": elo, "elo_interval": interval}
        text = f"Elo {elo:.0f} ± {interval:.0f} without search, after {played:,} league games; {'; '.join(texts)}"
        return EvalResult(elo, beats_best, values, text)

    def _fit(self) -> Fit:
        return Fit([(*pair, tally) for pair, tally in self._tallies.items()], RANDOM)

    def _most_informative(self, fit: Fit, new: Entrant) -> tuple[Entrant, Entrant]:
        pairs = list(combinations(self._pool, 2))
        return pairs[fit.most_informative(pairs, 2 * self._match_pairs, new)]

    def _side(self, seat: int, entrant: Entrant) -> Side:
        if entrant != RANDOM:
            load_into(self._seats[seat], self._pool[entrant], f"the weights after {entrant.updates:,} updates")
        return Side(self._policies[seat], entrant.random_share)

    def _play_mcts(self, entrant: Entrant, games: int) -> Generator[bool, None, Match]:
        game, run = self._game, self._run
        players = (policy_player(game, self._side(0, entrant).policy), rollout_player(game, MCTS[1], self._random))
        match = Match(game, players, games, run.evaluation.opening_moves, run.env.max_moves, self._random)
        while not match.done:
            match.step()
            yield False
        self._record(entrant, {"opponent_simulations": MCTS[1]}, match.tally, sum(match.lengths))
        return match

    def _play(self, one: Entrant, other: Entrant) -> Generator[bool, None, Tally]:
        # Networks without search repeat themselves, so many games need more openings than a few do.
        opening_moves = max(MIN_OPENING_MOVES, 2 * self._run.evaluation.opening_moves)
        sides = (self._side(0, one), self._side(1, other))
        tally, moves = yield from batched_match(
            self._game, sides, self._match_pairs, opening_moves, self._run.env.max_moves, self._random
        )
        self._record(one, {"opponent_step": other.updates, "opponent_random_share": other.random_share}, tally, moves)
        return tally

    def _record(self, entrant: Entrant, opponent_keys: Row, tally: Tally, moves: int) -> None:
        self._heartbeat.work += moves
        row = {"step": entrant.updates, "seconds": self._role_context.seconds, "random_share": entrant.random_share}
        row |= opponent_keys | vars(tally)
        self._role_context.folder.record("match", row)
        self._remember(row)

    def _remember(self, row: Row) -> None:
        """Add a match's row to its pair's tally."""
        opponent = Entrant(row["opponent_step"], row["opponent_random_share"]) if "opponent_step" in row else MCTS
        tally = self._tallies.setdefault((Entrant(row["step"], row["random_share"]), opponent), Tally())
        tally.wins += row["wins"]
        tally.draws += row["draws"]
        tally.losses += row["losses"]

    def _thin_pool(self, fit: Fit) -> None:
        """Keep the pool spread over all ratings, and drop the matches of former players, those with fewest first."""
        while len(self._pool) > POOL_SIZE:
            ranked = sorted(self._pool, key=fit.rating)
            gaps = [
                fit.rating(above)[0] - fit.rating(below)[0] for below, above in zip(ranked, ranked[2:], strict=False)
            ]
            _, crowded = min((gap, one) for gap, one in zip(gaps, ranked[1:], strict=False) if one != RANDOM)
            del self._pool[crowded]
        games: Counter[Name] = Counter()
        for pair, tally in self._tallies.items():
            games.update(dict.fromkeys(pair, tally.games))
        dropped = {name for name, _ in games.most_common()[RATED_PLAYERS:]} - {*self._pool, MCTS}
        self._tallies = {pair: tally for pair, tally in self._tallies.items() if dropped.isdisjoint(pair)}

    def close(self) -> None:
        """There is nothing to release."""
