"""Looks for positions that a game's observation cannot tell apart, although they play differently."""

import numpy as np

from protocol.errors import InputError
from protocol.game import CHANCE, OVER, Game, Positions, move_limit
from protocol.transport.packing import Array

POSITIONS = 1_500  # the sample's size
SIBLINGS = 8  # the most moves that are tried in each position of a random game
LOOK_AHEAD = 4  # moves for which two positions with one observation must go on alike
# Many games leave out a detail that seldom matters, such as Go's ko point or the moves left before a draw.
TOLERATED_SHARE = 0.05


def check_observation(game: Game, max_moves: int) -> None:
    """Refuse the game if many positions of random games look like another that has other moves or other results."""
    random = np.random.default_rng(0)
    first_seen: dict[bytes, Array] = {}
    sampled = hidden = 0
    states, plies = game.initial(1), 0
    for _ in range(POSITIONS):
        positions = game.inspect(states)
        if positions.mover[0] == OVER or plies >= move_limit(max_moves, game.longest):
            states, plies = game.initial(1), 0
            continue
        moves = random.permutation(positions.moves)[:SIBLINGS]
        children = game.play(states.repeat(len(moves), axis=0), moves)
        seen = game.inspect(children)
        for index in np.flatnonzero(seen.mover >= 0):
            child = children[index : index + 1]
            twin = first_seen.setdefault(seen.observation[index].tobytes(), child)
            sampled += 1
            hidden += twin is not child and _play_differently(game, np.concatenate([twin, child]), random)
        if sampled >= POSITIONS:
            break
        states, plies = children[:1], plies + (positions.mover[0] != CHANCE)
    if hidden > TOLERATED_SHARE * sampled:
        raise InputError(
            f"the observation of {game.name} hides part of the position. In random games, {hidden / sampled:.0%} of "
            "positions looked like another that has other moves or results, and a network cannot tell these apart. "
            "Give the game as a `repertory.GameState` whose `observation()` shows all that decides it"
        )


def _play_differently(game: Game, pair: Array, random: np.random.Generator) -> bool:
    """Whether two states come to differ within a few random moves, the same in both."""
    positions = game.inspect(pair)
    lead = positions.score[0] - positions.score[1]  # rewards that were paid earlier need not be shown
    for _ in range(LOOK_AHEAD):
        if not _alike(positions, lead):
            return True
        if positions.mover[0] == OVER:
            break
        pair = game.play(pair, np.full(2, random.choice(positions.moves)))
        positions = game.inspect(pair)
    return False


def _alike(pair: Positions, lead: float) -> bool:
    moves = np.split(pair.moves, pair.counts[:1])
    return bool(
        pair.mover[0] == pair.mover[1]
        and np.isclose(pair.score[0] - pair.score[1], lead)
        and np.array_equal(np.sort(moves[0]), np.sort(moves[1]))
        and np.array_equal(*pair.observation)
    )
