"""Rates a two-player game's weights against OpenSpiel's MCTS at rising budgets, and against `best`."""

from collections import defaultdict
from collections.abc import Generator

import numpy as np

from actors.evaluation.elo import Result, ratings
from actors.evaluation.match import Match, Player, Tally, policy_player, rollout_player
from actors.evaluation.scorers import EvalResult
from protocol.algorithm import Algorithm, Policy
from protocol.formats.checkpoint import Checkpoint, load_into
from protocol.formats.metrics import Row
from protocol.formats.run_folder import RunFolder
from protocol.game import Game
from protocol.meters import Heartbeat
from protocol.role import RoleContext
from protocol.settings import Section

BUDGETS = (10, 30, 100, 300, 1_000, 3_000)  # the opponents' simulations per move. The first is rated 0 Elo
PROMOTION_SHARE = 0.75  # winning this share of a match's points moves the agent on to the next budget
RATED_EVALUATIONS = 100  # recent evaluations in the Elo fit. Older ones stay only if they link two budgets


def comparable_matches(folder: RunFolder) -> list[Row]:
    """The rows of a run's matches since the last resume that changed the game or its evaluation."""
    resets = [row["seconds"] for row in folder.recorded("resume") if row.get("scores_reset")]
    return [row for row in folder.recorded("match") if not resets or row["seconds"] > resets[-1]]


class Ladder:
    """The scorer of a two-player game: its score is an Elo rating, fitted to the run's matches.

    Each match is recorded in metrics.jsonl, so the ratings survive a restart. In the fit, an opponent is named ("mcts",
    simulations), and a set of weights ("step", updates).
    """

    def __init__(
        self,
        algorithm: Algorithm[Section],
        game: Game,
        policy: Policy,
        role_context: RoleContext,
        seed: np.random.SeedSequence,
        heartbeat: Heartbeat,
    ) -> None:
        self._run = algorithm.run
        self._game = game
        self._role_context = role_context
        self._heartbeat = heartbeat
        self._random = np.random.default_rng(seed)
        self._player = policy_player(game, policy)
        self._best_networks = algorithm.networks().eval().requires_grad_(False)
        self._best_player = policy_player(game, algorithm.policy(self._best_networks, None))
        self._results: dict[int, list[Result]] = defaultdict(list)  # by the evaluated weights' update count
        self._budget = BUDGETS[0]
        for row in comparable_matches(role_context.folder):
            self._remember(row)

    def assess(self, updates: int, games: int, best: Checkpoint | None) -> Generator[bool, None, EvalResult]:
        """Play MCTS at rising budgets for as long as the agent is promoted, then play `best`, and refit the ratings."""
        texts = []
        while True:
            budget = self._budget
            opponent = rollout_player(self._game, budget, self._random)
            match = yield from self._play(updates, opponent, games, {"opponent_simulations": budget})
            texts.append(f"against MCTS {budget:,}: {match.tally}")
            if self._budget == budget:
                break
        values = {**match.summary(), "opponent_simulations": budget}
        best_updates = best.counters.updates if best else updates
        if best and best_updates != updates:
            load_into(self._best_networks, best.networks, "checkpoints/best")
            tally = (yield from self._play(updates, self._best_player, games, {"opponent_step": best_updates})).tally
            texts.append(f"against the best so far ({best_updates:,} updates): {tally}")
            values["win_rate_against_best"] = tally.wins / tally.games
        rated = ratings([result for results in self._results.values() for result in results], ("mcts", BUDGETS[0]))
        elo, interval = rated["step", updates]
        values |= {"elo": elo, "elo_interval": interval}
        beats_best = elo >= rated["step", best_updates][0]
        return EvalResult(elo, beats_best, values, f"Elo {elo:.0f} ± {interval:.0f}; {'; '.join(texts)}")

    def _play(
        self, updates: int, opponent: Player, games: int, opponent_keys: dict[str, int]
    ) -> Generator[bool, None, Match]:
        """Play one match and record it. `opponent_keys` identify the opponent in metrics.jsonl."""
        run = self._run
        players = (self._player, opponent)
        match = Match(self._game, players, games, run.evaluation.opening_moves, run.env.max_moves, self._random)
        while not match.done:
            match.step()
            yield False
        self._heartbeat.work += sum(match.lengths)
        row = {"step": updates, "seconds": self._role_context.seconds, **opponent_keys, **vars(match.tally)}
        self._role_context.folder.record("match", row)
        self._remember(row)
        return match

    def _remember(self, row: dict[str, float]) -> None:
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

    def close(self) -> None:
        """There is nothing to release."""
