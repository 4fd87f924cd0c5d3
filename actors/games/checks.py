"""Plays random games to check a game's code: that it keeps the `GameState` contract, and shows the whole position."""

import numpy as np

from actors.games.own import OwnGame
from protocol.errors import InputError
from protocol.interfaces.game import CHANCE, OVER, Game, Positions, State, move_limit
from protocol.transport.packing import Array

# The check ends after this many games or this many moves, whichever comes first.
GAMES = 100
MOVES = 5_000
OPENSPIEL_MOVES = 200  # its games have tests of their own
POSITIONS = 1_500  # the sample's size
SIBLINGS = 8  # the most moves that are tried in each position of a random game
LOOK_AHEAD = 4  # moves for which two positions with one observation must go on alike
# Many games leave out a detail that seldom matters, such as Go's ko point or the moves left before a draw.
TOLERATED_SHARE = 0.05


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
