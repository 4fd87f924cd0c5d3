"""Perfect players of small games."""

from functools import cache

import numpy as np


def solve(state, solved: dict) -> float:
    """Solve a small game by minimax, and return the value of `state` for player 0.

    Fills `solved` with `str(state): (state, {move: value for the player to move})` for each unfinished position.
    """
    if state.is_terminal():
        return state.returns()[0]
    sign = 1 - 2 * state.current_player()
    if str(state) not in solved:
        solved[str(state)] = state, {move: sign * solve(state.child(move), solved) for move in state.legal_actions()}
    return sign * max(solved[str(state)][1].values())


def best_moves(values: dict) -> list[int]:
    return [move for move, value in values.items() if value == max(values.values())]


@cache
def pig_rolls(goal: int) -> np.ndarray:
    """Pig's optimal policy, by value iteration (Neller and Presser, 2004).

    Returns whether to roll, indexed by [own score, opponent's score, turn total].
    """
    own, other, total = np.indices((goal, goal, goal))
    wins = np.full((goal, goal, goal + 6), 0.5)  # the probability of winning
    score_if_held = np.add.outer(np.arange(goal), np.arange(goal + 6))[:, None]
    won = np.broadcast_to(score_if_held >= goal, wins.shape)
    for _ in range(1000):
        wins[won] = 1
        roll = (1 - wins[other, own, 0] + sum(wins[own, other, total + die] for die in range(2, 7))) / 6
        hold = 1 - wins[other, np.minimum(own + total, goal - 1), 0]
        wins[..., :goal] = np.maximum(roll, hold)
    return roll >= hold


def optimal_pig(states) -> list[int]:
    """The optimal move in each state of OpenSpiel's Pig, where 0 rolls and 1 holds."""
    moves = []
    for state in states:
        mover, legal = state.current_player(), state.legal_actions()
        rolls = pig_rolls(state.get_game().get_parameters()["winscore"])
        total, *scores = np.reshape(state.observation_tensor(), (3, -1)).argmax(1)
        if len(legal) == 1:
            moves.append(legal[0])
        else:
            moves.append(0 if rolls[scores[mover], scores[1 - mover], total] else 1)
    return moves
