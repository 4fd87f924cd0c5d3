"""Plays random games, and reports the first way in which a game's code breaks the `GameState` contract."""

import numpy as np

from actors.games.observation_check import check_observation
from actors.games.own import OwnGame
from protocol.errors import InputError
from protocol.game import CHANCE, Game, State, move_limit
from protocol.transport.packing import Array

# The check ends after this many games or this many moves, whichever comes first.
GAMES = 100
MOVES = 5_000
OPENSPIEL_MOVES = 200  # its games have tests of their own


def check_game(game: Game, max_moves: int) -> str:
    """Every test of a game, for `check` and `train` alike. Returns a line of text that says what was played."""
    text = check_rules(game, max_moves, MOVES if isinstance(game, OwnGame) else OPENSPIEL_MOVES)
    check_observation(game, max_moves)
    return text


def check_rules(game: Game, max_moves: int, budget: int = MOVES) -> str:
    """Raise `InputError` at the first broken rule, or return a line of text that says what was played."""
    random = np.random.default_rng(0)
    games = played = unfinished = 0
    while games < GAMES and played < budget:
        state = game.new_state()
        moves: list[int] = []
        while len(moves) < min(move_limit(max_moves, game.longest), budget):
            if problem := _broken_rule(game, state, random):
                raise InputError(f"{game.name}, after the moves {moves}: {problem}")
            if state.is_terminal():
                break
            options = [move for move, _ in state.chance_outcomes()] if state.is_chance_node() else state.legal_actions()
            moves.append(int(random.choice(options)))
            state = state.child(moves[-1])
        games += 1
        played += len(moves)
        if not state.is_terminal():
            unfinished += 1
    text = f"{game.name}: {games} random games of {played / games:.0f} moves kept the rules, {unfinished} unfinished"
    if isinstance(game, OwnGame) and game.declared_symmetries:
        held = len(game.symmetries.actions) - 1 if game.symmetries else 0
        text += f". Symmetries that held: {held}"
        if untested := len(game.declared_symmetries.actions) - 1 - held:
            text += f". {untested} more could not be tested, as they change the starting position, and are not used"
    return text


def _broken_rule(game: Game, state: State, random: np.random.Generator) -> str | None:
    """Describe what is wrong with this state, or return None if nothing is."""
    if state.is_terminal():
        returns = np.asarray(state.returns(), float)
        if returns.shape != (game.players,) or not (np.abs(returns) <= game.max_return).all():
            return f"returns() gives {returns}, not {game.players} numbers within max_return ({game.max_return:g})"
        if game.players == 2 and returns.sum():
            return f"returns() gives {returns}, whose sum is not 0"
        return None
    if state.current_player() == CHANCE:
        chances = np.array([chance for _, chance in state.chance_outcomes()])
        if not (np.isclose(chances.sum(), 1) and (chances > 0).all()):
            return "the probabilities of chance_outcomes() must be positive and sum to 1"
        return None
    if state.current_player() not in range(game.players):
        return f"current_player() gives {state.current_player()!r}"
    legal = np.array(list(state.legal_actions())).tolist()  # as Python's numbers, if the game gives numpy's
    if not legal:
        return "the game is not over, but no move is legal"
    if len(set(legal)) < len(legal) or not all(move in range(game.actions) for move in legal):
        return f"legal_actions() gives {legal}, not distinct numbers from 0 to {game.actions - 1}"
    before = _fingerprint(game, state)
    move = int(random.choice(legal))
    if not np.isfinite(before).all():
        return "the observation is not finite"
    after = _fingerprint(game, state.child(move))
    if not np.array_equal(before, _fingerprint(game, state)):
        return "a move on a clone changes the original"
    if not np.array_equal(after, _fingerprint(game, state.child(move)), equal_nan=True):
        return f"move {move} gives two different results. Make the luck a CHANCE node"
    return None


def _fingerprint(game: Game, state: State) -> Array:
    """All that the runtime can see of a state, as one vector for comparison."""
    positions = game.inspect(game.adopt([state]))
    return np.concatenate([positions.observation.ravel(), positions.mover, positions.score, positions.moves])
