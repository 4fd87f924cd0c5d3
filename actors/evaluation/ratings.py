"""Rates the weights of a two-player game throughout a run: by a ladder of MCTS opponents, or by a league."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from copy import copy
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from torch import nn

from actors.evaluation.elo import Fit, Name, Result
from actors.evaluation.matches import BatchedMatch, Match, Player, Side, match_summary, policy_player, rollout_player
from actors.evaluation.play import Results, Tally, Work
from actors.evaluation.scoring import EvalResult, ScorerContext
from protocol.formats.checkpoint import Checkpoint, Tensors, load_into
from protocol.formats.metrics import Row
from protocol.interfaces.algorithm import Algorithm
from protocol.settings import Section

# The ladder.
BUDGETS = (10, 30, 100, 300, 1_000, 3_000)  # the opponents' simulations per move. The first is rated 0 Elo
PROMOTION_SHARE = 0.75  # winning this share of a match's points moves the agent on to the next budget
RATED_EVALUATIONS = 100  # recent evaluations in the Elo fit. Older ones stay only if they link two budgets
MCTS = ("mcts", BUDGETS[0])

# The league.
MATCH_GAMES = 128
TARGET_INTERVAL = 60.0  # an evaluation ends once the 95% interval of its rating is within this many Elo
MIN_OPENING_MOVES = 2
# A match that one side wins by this share of the points says little, so weakened copies of the winner bridge the gap.
LOPSIDED_SHARE = 0.9
BRIDGE_SHARES = (0.4, 0.15)  # their shares of random moves
POOL_SIZE = 24  # the players whose weights stay in memory
RATED_PLAYERS = 100  # the players whose matches stay in the fit


class _Rated(ABC):
    """A scorer whose score is an Elo rating. Each match is recorded in metrics.jsonl, so ratings survive a restart."""

    def __init__(self, algorithm: Algorithm[Section], context: ScorerContext) -> None:
        assert algorithm.task.game
        self._run = algorithm.run
        self._game = algorithm.task.game
        self._context = context
        self._random = np.random.default_rng(context.seed)

    def _earlier_matches(self) -> list[Row]:
        """The rows of the run's matches since the last resume that changed the game or its evaluation."""
        folder = self._context.role.folder
        resets = [row["seconds"] for row in folder.recorded("resume") if row.get("scores_reset")]
        return [row for row in folder.recorded("match") if not resets or row["seconds"] > resets[-1]]

    def _match(self, one: Player, other: Player, games: int, keys: Row) -> Work[Results]:
        match = Match(self._game, games, self._run.evaluation.opening_moves, self._run.env.max_moves, self._random)
        return self._recorded(match.between(one, other), keys)

    def _recorded(self, match: Work[Results], keys: Row) -> Work[Results]:
        """Play a match and record it. `keys` identify its players in metrics.jsonl."""
        results = yield from match
        self._context.heartbeat.work += int(results.lengths.sum())
        row = keys | {"seconds": self._context.role.seconds} | vars(results.tally)
        self._context.role.folder.record("match", row)
        self._remember(row)
        return results

    @abstractmethod
    def _remember(self, row: Row) -> None:
        """Add a match's row to the fit."""


class Ladder(_Rated):
    """Rates the searching agent against OpenSpiel's MCTS at rising budgets, and against `best`.

    In the fit, an opponent is named ("mcts", simulations), and a set of weights ("step", updates).
    """

    def __init__(self, algorithm: Algorithm[Section], networks: nn.ModuleDict, context: ScorerContext) -> None:
        super().__init__(algorithm, context)
        self._player = policy_player(self._game, algorithm.policy(networks, None))
        self._best_networks = algorithm.networks().eval().requires_grad_(False)
        self._best_player = policy_player(self._game, algorithm.policy(self._best_networks, None))
        self._results: dict[int, list[Result]] = defaultdict(list)  # by the evaluated weights' update count
        self._budget = BUDGETS[0]
        for row in self._earlier_matches():
            self._remember(row)

    def __call__(self, updates: int, games: int, best: Checkpoint | None) -> Work[EvalResult]:
        """Play MCTS at rising budgets for as long as the agent is promoted, then play `best`, and refit the ratings."""
        texts = []
        while True:
            budget = self._budget
            opponent = rollout_player(self._game, budget, self._random)
            keys = {"step": updates, "opponent_simulations": budget}
            results = yield from self._match(self._player, opponent, games, keys)
            texts.append(f"against MCTS {budget:,}: {results.tally}")
            if self._budget == budget:
                break
        values = match_summary(results) | {"opponent_simulations": budget}
        best_updates = best.counters.updates if best else updates
        if best and best_updates != updates:
            load_into(self._best_networks, best.networks, "checkpoints/best")
            keys = {"step": updates, "opponent_step": best_updates}
            tally = (yield from self._match(self._player, self._best_player, games, keys)).tally
            texts.append(f"against the best so far ({best_updates:,} updates): {tally}")
            values["win_rate_against_best"] = tally.wins / tally.games
        fit = Fit([result for own in self._results.values() for result in own], MCTS)
        elo, interval = fit.rating(("step", updates))
        values |= {"elo": elo, "elo_interval": interval}
        beats_best = elo >= fit.rating(("step", best_updates))[0]
        return EvalResult(elo, beats_best, values, f"Elo {elo:.0f} ± {interval:.0f}; {'; '.join(texts)}")

    def _remember(self, row: Row) -> None:
        """Add a match's row to the fit, move on to the next budget if it earned that, and drop old matches."""
        updates = int(row["step"])
        tally = Tally(int(row["wins"]), int(row["draws"]), int(row["losses"]))
        budget = row.get("opponent_simulations")
        opponent = ("mcts", budget) if budget else ("step", row["opponent_step"])
        self._results[updates].append((("step", updates), opponent, tally))
        if budget and tally.points >= PROMOTION_SHARE * tally.games:
            self._budget = next((higher for higher in BUDGETS if higher > budget), BUDGETS[-1])
        for old in list(self._results)[:-RATED_EVALUATIONS]:
            budgets_played = {name for _, name, _ in self._results[old] if name[0] == "mcts"}
            if len(budgets_played) < 2:
                del self._results[old]


class Entrant(NamedTuple):
    """A player of the league: the weights after so many updates, with a share of random moves."""

    updates: int
    random_share: float = 0.0


RANDOM = Entrant(0, 1.0)  # rated 0 Elo


def without_search(algorithm: Algorithm[Section]) -> Algorithm[Section]:
    """The algorithm with `evaluation_simulations = 0`, if it has that setting."""
    bare = copy(algorithm)
    if hasattr(algorithm.settings, "evaluation_simulations"):
        bare.settings = replace(algorithm.settings, evaluation_simulations=0)
    return bare


class League(_Rated):
    """Rates the networks alone, above random play, by many quick games against earlier weights.

    After a restart, its pool of weights starts again from `best`.
    """

    def __init__(self, algorithm: Algorithm[Section], networks: nn.ModuleDict, context: ScorerContext) -> None:
        super().__init__(algorithm, context)
        self._networks = networks  # the evaluator loads the weights to assess in these
        self._match_games = min(MATCH_GAMES, self._run.evaluation.league_games + 1) // 2 * 2
        # For each side of a match, networks that take its player's weights, and their policy.
        self._seats = [algorithm.networks().eval().requires_grad_(False) for _ in range(2)]
        self._policies = [without_search(algorithm).policy(seat, None) for seat in self._seats]
        self._pool: dict[Entrant, Tensors] = {RANDOM: {}}
        self._tallies: dict[tuple[Name, Name], Tally] = {}  # the sum of each pair's matches
        for row in self._earlier_matches():
            if "random_share" in row:
                self._remember(row)

    def __call__(self, updates: int, games: int, best: Checkpoint | None) -> Work[EvalResult]:
        """Play `games` against MCTS, then `best`, then whichever matches of the pool say most about the new rating."""
        new = Entrant(updates)
        rival = Entrant(best.counters.updates) if best and best.counters.updates != updates else RANDOM
        if best and rival != RANDOM:
            self._pool[rival] = best.networks
        self._pool[new] = {name: tensor.clone() for name, tensor in self._networks.state_dict().items()}
        player = policy_player(self._game, self._side(0, new).policy)
        opponent = rollout_player(self._game, MCTS[1], self._random)
        keys = {"step": updates, "random_share": 0.0, "opponent_simulations": MCTS[1]}
        results = yield from self._match(player, opponent, games, keys)
        values = match_summary(results) | {"opponent_simulations": MCTS[1]}
        texts = [f"against MCTS {MCTS[1]}: {results.tally}"]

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
        return pairs[fit.most_informative(pairs, self._match_games, new)]

    def _side(self, seat: int, entrant: Entrant) -> Side:
        if entrant != RANDOM:
            load_into(self._seats[seat], self._pool[entrant], f"the weights after {entrant.updates:,} updates")
        return Side(self._policies[seat], entrant.random_share)

    def _play(self, one: Entrant, other: Entrant) -> Work[Tally]:
        # Networks without search repeat themselves, so many games need more openings than a few do.
        opening_moves = max(MIN_OPENING_MOVES, 2 * self._run.evaluation.opening_moves)
        match = BatchedMatch(self._game, self._match_games, opening_moves, self._run.env.max_moves, self._random)
        keys = {"step": one.updates, "random_share": one.random_share}
        keys |= {"opponent_step": other.updates, "opponent_random_share": other.random_share}
        return (yield from self._recorded(match.between(self._side(0, one), self._side(1, other)), keys)).tally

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
