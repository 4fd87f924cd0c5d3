"""The ways to evaluate a policy, such as by mean return or by matches, and the one place that chooses between them."""

import re
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import nn

from actors.environments.factory import make_environments
from actors.evaluation.elo import ratings
from actors.evaluation.episodes import Evaluation, copies_for
from actors.evaluation.ladder import Ladder
from actors.evaluation.league import League
from actors.evaluation.match import Match, Player, policy_player, rollout_player
from actors.evaluation.multi_agent import SeveralAgents
from actors.evaluation.scorers import MeanReturn, Scorer, exploring
from protocol.algorithm import Algorithm, Policy
from protocol.errors import InputError
from protocol.game import Game
from protocol.meters import Heartbeat
from protocol.multi_agent import MultiAgent
from protocol.role import RoleContext
from protocol.settings import Section
from protocol.task import Task

DEFAULT_OPPONENT = "mcts:100"
# From the path of another run to its task and its latest policy.
LoadRun = Callable[[str], tuple[Task, Policy]]


class EvaluationMode(Protocol):
    """How one task's policy is evaluated, both during training and by `repertory eval`."""

    def scorer(self, role_context: RoleContext, seed: np.random.SeedSequence, heartbeat: Heartbeat) -> Scorer:
        """The scorer that the evaluator role uses throughout a run."""

    def evaluate(
        self, episodes: int, seed: np.random.SeedSequence, against: str | None, load_run: LoadRun
    ) -> dict[str, Any]:
        """Play `episodes` once, and return the summary. `against` is `mcts:N`, `gtp:COMMAND` or another run."""


def evaluation_mode(algorithm: Algorithm[Section], networks: nn.ModuleDict, sample: bool = False) -> EvaluationMode:
    """Matches for a two-player board game, and the mean return for any other task of a single agent.

    With `sample`, a single agent explores in `evaluate` as actors do.
    """
    if isinstance(algorithm, MultiAgent):
        return SeveralAgents(algorithm, networks)
    policy = algorithm.policy(networks, exploring(0) if sample else None)
    game = algorithm.task.game
    if game and game.players == 2:
        return TwoPlayer(algorithm, game, networks, policy)
    return SinglePlayer(algorithm, networks, policy)


@dataclass(frozen=True)
class SinglePlayer:
    """Evaluation by the mean return of fresh episodes."""

    algorithm: Algorithm[Section]
    networks: nn.ModuleDict
    policy: Policy

    def scorer(self, role_context: RoleContext, seed: np.random.SeedSequence, heartbeat: Heartbeat) -> Scorer:
        return MeanReturn(self.algorithm, self.networks, role_context.folder, seed, heartbeat)

    def evaluate(
        self, episodes: int, seed: np.random.SeedSequence, against: str | None, load_run: LoadRun
    ) -> dict[str, Any]:
        run, task = self.algorithm.run, self.algorithm.task
        if against:
            raise InputError(f"--against is for games of two players, and the run learned {task.name}")
        with closing(make_environments(run, task, copies_for(run, episodes))) as environments:
            evaluation = Evaluation(environments, self.policy, run.evaluation, episodes, seed)
            while not evaluation.done:
                evaluation.step()
        return evaluation.summary()


@dataclass(frozen=True)
class TwoPlayer:
    """Evaluation by matches against an opponent, summarised as an Elo rating."""

    algorithm: Algorithm[Section]
    game: Game
    networks: nn.ModuleDict
    policy: Policy

    def scorer(self, role_context: RoleContext, seed: np.random.SeedSequence, heartbeat: Heartbeat) -> Scorer:
        if self.algorithm.run.evaluation.league_games:
            return League(self.algorithm, self.game, self.networks, role_context, seed, heartbeat)
        return Ladder(self.algorithm, self.game, self.policy, role_context, seed, heartbeat)

    def evaluate(
        self, episodes: int, seed: np.random.SeedSequence, against: str | None, load_run: LoadRun
    ) -> dict[str, Any]:
        run = self.algorithm.run
        against = against or DEFAULT_OPPONENT
        random = np.random.default_rng(seed)
        with ExitStack() as engines:
            players = (policy_player(self.game, self.policy), self._opponent(against, random, load_run, engines))
            match = Match(self.game, players, episodes, run.evaluation.opening_moves, run.env.max_moves, random)
            tally = match.finish()
        agent, opponent = ("run", 0), ("opponent", 0)
        elo, interval = ratings([(agent, opponent, tally)], anchor=opponent)[agent]
        resigned = len(match.resigned)
        return match.summary() | {"against": against, "resigned": resigned, "elo": elo, "elo_interval": interval}

    def _opponent(self, name: str, random: np.random.Generator, load_run: LoadRun, engines: ExitStack) -> Player:
        if name.startswith("gtp:"):
            from actors.evaluation.gtp_engine import engine_player  # which imports OpenSpiel

            return engines.enter_context(engine_player(name.removeprefix("gtp:"), self.algorithm.task))
        if name.startswith("mcts:"):
            simulations = name.removeprefix("mcts:")
            if not re.fullmatch(r"[2-9]|[1-9][0-9]{1,6}", simulations):
                raise InputError(f"--against mcts:N takes from 2 to 9,999,999 simulations, not {simulations!r}")
            return rollout_player(self.game, int(simulations), random)
        task, policy = load_run(name)
        if task.game is None:
            raise InputError(f"{name} plays another game: it learned {task.name}")
        try:
            task.game.adopt([self.game.new_state()])
        except InputError as error:
            raise InputError(f"{name} plays another game: {error}") from None
        return policy_player(task.game, policy)
