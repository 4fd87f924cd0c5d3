"""Rates a two-player game's weights against OpenSpiel's MCTS at rising budgets, and against `best`."""

from collections import defaultdict
from collections.abc import Generator

import numpy as np

from actors.evaluation.elo import Result, ratings
from actors.evaluation.match import Match, Player, Tally, policy_player, rollout_player
from actors.evaluation.scorers import EvalResult
from protocol.algorithm import Algorithm, Policy
from protocol.formats.checkpoint import Checkpoint, load_into
from protocol.game import Game
from protocol.meters import Heartbeat
from protocol.role import RoleContext
from protocol.settings import Section

BUDGETS = (10, 30, 100, 300, 1_000, 3_000)  # simulations. The first is rated 0
PASS_MARK = 0.75  # the share of the points at which the next budget is tried
REMEMBERED = 100  # evaluations in the fit, beside those that link two budgets


class Ladder:
    """Results are kept in metrics.jsonl, so the ratings outlive a restart."""

    def __init__(
        self,
        algorithm: Algorithm[Section],
        game: Game,
        policy: Policy,
        role_context: RoleContext,
        seed: np.random.SeedSequence,
        heartbeat: Heartbeat,
    ) -> None:
        self._run, self._game, self._role_context, self._heartbeat = algorithm.run, game, role_context, heartbeat
        self._random = np.random.default_rng(seed)
        self._player = policy_player(game, policy)
        self._rival_networks = algorithm.networks().eval().requires_grad_(False)
        self._rival = policy_player(game, algorithm.policy(self._rival_networks, None))
        self._results: dict[int, list[Result]] = defaultdict(list)  # by the step that played them
        self._budget = BUDGETS[0]
        # Matches from before a change of the game, or of how it is evaluated, say nothing of today's ratings.
        resets = [row["seconds"] for row in role_context.folder.recorded("resume") if row.get("scores_reset")]
        for row in role_context.folder.recorded("match"):
            if not resets or row["seconds"] > resets[-1]:
                self._remember(row)

    def assess(self, step: int, games: int, best: Checkpoint | None) -> Generator[bool, None, EvalResult]:
        texts = []
        while True:
            budget = self._budget
            opponent = rollout_player(self._game, budget, self._random)
            match = yield from self._play(step, opponent, games, {"opponent_simulations": budget})
            texts.append(f"against MCTS {budget:,}: {match.tally}")
            if self._budget == budget:
                break
        values = {**match.summary(), "opponent_simulations": budget}
        rival = best.counters.updates if best else step
        if best and rival != step:
            load_into(self._rival_networks, best.networks, "checkpoints/best")
            tally = (yield from self._play(step, self._rival, games, {"opponent_step": rival})).tally
            texts.append(f"against step {rival:,}: {tally}")
            values["win_rate_against_best"] = tally.wins / tally.games
        rated = ratings([result for results in self._results.values() for result in results], ("mcts", BUDGETS[0]))
        elo, interval = rated["step", step]
        values |= {"elo": elo, "elo_interval": interval}
        return EvalResult(
            elo, elo >= rated["step", rival][0], values, f"Elo {elo:.0f} ± {interval:.0f}; {'; '.join(texts)}"
        )

    def _play(self, step: int, opponent: Player, games: int, who: dict[str, int]) -> Generator[bool, None, Match]:
        run = self._run
        players = (self._player, opponent)
        match = Match(self._game, players, games, run.evaluation.opening_moves, run.env.max_moves, self._random)
        while not match.done:
            match.step()
            yield False
        self._heartbeat.work += sum(match.lengths)
        row = {"step": step, "seconds": self._role_context.seconds, **who, **vars(match.tally)}
        self._role_context.folder.record("match", row)
        self._remember(row)
        return match

    def _remember(self, row: dict[str, float]) -> None:
        step, tally = int(row["step"]), Tally(*(int(row[key]) for key in ("wins", "draws", "losses")))
        budget = row.get("opponent_simulations")
        self._results[step].append(
            (("step", step), ("mcts", budget) if budget else ("step", row["opponent_step"]), tally)
        )
        if budget and tally.points >= PASS_MARK * tally.games:
            self._budget = next((higher for higher in BUDGETS if higher > budget), BUDGETS[-1])
        for old in list(self._results)[:-REMEMBERED]:
            if len({opponent for _, opponent, _ in self._results[old] if opponent[0] == "mcts"}) < 2:
                del self._results[old]

    def close(self) -> None:
        """There is nothing to release."""
