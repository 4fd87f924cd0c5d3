"""Plays random games, and names the first rule that a game's code breaks."""

import numpy as np

from protocol.errors import InputError
from protocol.game import CHANCE, Game, State
from protocol.transport.packing import Array

GAMES, MOVES = 100, 5_000  # whichever comes first


def check_rules(game: Game, max_moves: int) -> str:
    """Returns a line that says what was played."""
    random, games, played, unfinished = np.random.default_rng(0), 0, 0, 0
    while games < GAMES and played < MOVES:
        state = game.new_state()
        moves: list[int] = []
        while len(moves) < max_moves:
            if problem := _problem(game, state, random):
                raise InputError(f"{game.name}, after the moves {moves}: {problem}")
            if state.is_terminal():
                break
            options = [move for move, _ in state.chance_outcomes()] if state.is_chance_node() else state.legal_actions()
            moves.append(int(random.choice(options)))
            state = state.child(moves[-1])
        games, played, unfinished = games + 1, played + len(moves), unfinished + (not state.is_terminal())
    return f"{game.name}: {games} random games of {played / games:.0f} moves kept the rules, {unfinished} cut off"


def _problem(game: Game, state: State, random: np.random.Generator) -> str | None:
    if state.is_terminal():
        returns = np.asarray(state.returns(), float)
        if returns.shape != (game.players,) or not (np.abs(returns) <= game.max_return).all():
            return f"returns() gives {returns}, not {game.players} numbers within max_return ({game.max_return:g})"
        return f"returns() gives {returns}, whose sum is not 0" if game.players == 2 and returns.sum() else None
    if state.current_player() == CHANCE:
        chances = np.array([chance for _, chance in state.chance_outcomes()])
        return None if np.isclose(chances.sum(), 1) and (chances > 0).all() else "the chances are not shares of 1"
    if state.current_player() not in range(game.players):
        return f"current_player() gives {state.current_player()!r}"
    legal = list(state.legal_actions())
    if not legal:
        return "the game is not over, but no move is legal"
    if len(set(legal)) < len(legal) or not all(move in range(game.actions) for move in legal):
        return f"legal_actions() gives {legal}, not distinct numbers from 0 to {game.actions - 1}"
    before, move = _picture(game, state), int(random.choice(legal))
    if not np.isfinite(before).all():
        return "the observation is not finite"
    after = _picture(game, state.child(move))
    if not np.array_equal(before, _picture(game, state)):
        return "a move on a clone changes the original"
    if not np.array_equal(after, _picture(game, state.child(move)), equal_nan=True):
        return f"move {move} gives two different results. Make the luck a CHANCE node"
    return None


def _picture(game: Game, state: State) -> Array:
    seen = game.inspect(game.adopt([state]))
    return np.concatenate([seen.observation.ravel(), seen.mover, seen.score, seen.moves])
