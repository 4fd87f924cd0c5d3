"""A match between two policies that stays in the game's batched form, for the many quick games of a league."""

from collections.abc import Generator
from dataclasses import dataclass

import numpy as np
import torch

from actors.environments.boards import play_random, random_openings, sample_moves
from actors.evaluation.match import Tally
from protocol.algorithm import Policy
from protocol.game import OVER, Game, Positions, move_limit
from protocol.task import Situation
from protocol.transport.packing import Array

PLIES_PER_YIELD = 8  # about as much work as a step of an actor, so that a serial run shares its turns fairly


@dataclass(frozen=True)
class Side:
    """One player of a batched match: a policy, of whose moves a share is replaced by uniformly random ones."""

    policy: Policy
    random_share: float


def batched_match(
    game: Game, sides: tuple[Side, Side], pairs: int, opening_moves: int, max_moves: int, random: np.random.Generator
) -> Generator[bool, None, tuple[Tally, int]]:
    """Play `pairs` random openings, each from both sides. Returns the first side's tally, and the number of moves.

    It yields False after every few moves of all the games. A game that reaches `max_moves` is a draw.
    """
    states = random_openings(game, pairs, random, opening_moves, opening_moves).repeat(2, axis=0)
    seats = np.arange(2 * pairs) % 2  # the player that the first side is, in each unfinished game
    positions = game.inspect(states)
    wins = losses = moves_played = 0
    for ply in range(move_limit(max_moves, game.longest)):
        playing = positions.mover != OVER
        if not playing.any():
            break
        moves = np.zeros(len(states), np.int64)
        moves[playing] = sample_moves(positions, playing, random)
        for order, side in enumerate(sides):
            turn = (positions.mover == seats ^ order) & (random.random(len(states)) >= side.random_share)
            if turn.any():
                moves[turn] = _act(game, side.policy, states, positions, turn)
        states, seats = game.play(states[playing], moves[playing]), seats[playing]
        if game.has_chance:
            play_random(game, states, random)
        positions = game.inspect(states)
        results = np.where(seats, -positions.score, positions.score)[positions.mover == OVER]
        wins += int((results > 0).sum())
        losses += int((results < 0).sum())
        moves_played += len(states)
        if ply % PLIES_PER_YIELD == 0:
            yield False
    cut_off = int(np.count_nonzero(positions.mover != OVER))
    return Tally(wins, 2 * pairs - wins - losses, losses, cut_off), moves_played


def _act(game: Game, policy: Policy, states: Array, positions: Positions, which: Array) -> Array:
    """The policy's moves in the states of the mask `which`."""
    legal = positions.legal(game.actions)[which]
    situation = Situation(positions.observation[which, None], legal, np.ones(len(legal), np.bool_), states[which])
    with torch.inference_mode():
        return policy.act(situation, 1.0).action
