"""Evaluates a board game of two players by matches, which are summarised as an Elo rating."""

import re
from contextlib import ExitStack
from typing import Any

import numpy as np
from torch import nn

from actors.evaluation.elo import match_rating
from actors.evaluation.matches import Match, Player, match_summary, policy_player, rollout_player
from actors.evaluation.play import Work, alone, finish, play
from actors.evaluation.ratings import Ladder, League
from actors.evaluation.scoring import LoadRun, Mode, Scorer, ScorerContext, Seed
from actors.evaluation.video import MOVES_PER_SECOND, Film, Recording
from protocol.errors import InputError
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.game import Game
from protocol.interfaces.policy import Explore, Policy
from protocol.settings import Section, Settings

DEFAULT_OPPONENT = "mcts:100"


class TwoPlayers(Mode):
    """The mode of a board game of two players."""

    def __init__(self, algorithm: Algorithm[Section], networks: nn.ModuleDict, game: Game) -> None:
        super().__init__(algorithm, networks)
        self.game = game

    def scorer(self, context: ScorerContext) -> Scorer:
        kind = League if self.run.evaluation.league_games else Ladder
        return kind(self.algorithm, self.networks, context)

    def evaluate(
        self, episodes: int, seed: Seed, explore: Explore | None, against: str | None, load_run: LoadRun
    ) -> dict[str, Any]:
        against = against or DEFAULT_OPPONENT
        random = np.random.default_rng(seed)
        player = policy_player(self.game, self.algorithm.policy(self.networks, explore))
        match = Match(self.game, episodes, self.run.evaluation.opening_moves, self.run.env.max_moves, random)
        with ExitStack() as engines:
            results = finish(match.between(player, self._opponent(against, random, load_run, engines)))
        return match_summary(results) | {"against": against, "resigned": match.resigned} | match_rating(results.tally)

    def _opponent(self, name: str, random: np.random.Generator, load_run: LoadRun, engines: ExitStack) -> Player:
        if name.startswith("gtp:"):
            from actors.evaluation.gtp_engine import engine_player  # which imports OpenSpiel

            return engines.enter_context(engine_player(name.removeprefix("gtp:"), self.task))
        if name.startswith("mcts:"):
            simulations = name.removeprefix("mcts:")
            if not re.fullmatch(r"[2-9]|[1-9][0-9]{1,6}", simulations):
                raise InputError(f"--against mcts:N takes from 2 to 9,999,999 simulations, not {simulations!r}")
            return rollout_player(self.game, int(simulations), random)
        other, networks = load_run(name)
        task = other.task
        if task.game is None:
            raise InputError(f"{name} plays another game: it learned {task.name}")
        try:
            task.game.adopt([self.game.new_state()])
        except InputError as error:
            raise InputError(f"{name} plays another game: {error}") from None
        return policy_player(task.game, other.policy(networks, None))

    def record(self, seed: Seed, explore: Explore | None, max_steps: int = 0) -> Work[Recording]:
        return record_game(self.game, self.algorithm.policy(self.networks, explore), self.run, seed)


def record_game(game: Game, policy: Policy, run: Settings, seed: Seed) -> Work[Recording]:
    """Record a board game as its text. The policy has every seat."""
    opening_moves = run.evaluation.opening_moves if game.players == 2 else 0
    match = Match(game, 1, opening_moves, run.env.max_moves, np.random.default_rng(seed))
    film = Film(lambda: str(match.states[0]))
    results = yield from play(match, [policy_player(game, policy)], alone(1, game.players), seed, film.on_step)
    caption = f"{game.name}, return {results.returns[0, 0]:g} for the first player"
    return Recording.of(film.frames, caption, MOVES_PER_SECOND)
