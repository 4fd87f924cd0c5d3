"""Symmetries as permutations: those of a square board, and those that a user's game declares, which are tested."""

from collections.abc import Callable

import numpy as np

from actors.games.random_play import play_random
from protocol.errors import InputError
from protocol.interfaces.game import OVER, Game, Positions, Symmetries
from protocol.interfaces.game_state import GameState
from protocol.transport.packing import Array

GAMES = 5  # for each symmetry
MOVES = 100  # the most that each of them lasts
CHANCE_TRIES = 50  # draws of chance, among which the image of a game's own draw is looked for


def square_symmetries(size: int, planes: int) -> Symmetries:
    """The eight of a board of [size, size, planes] whose moves are its cells and then a pass. The identity is first."""
    cells = np.arange(size * size).reshape(size, size)
    turned = [np.rot90(cells, turns) for turns in range(4)]
    images = np.reshape(turned + [np.fliplr(image) for image in turned], (8, -1))
    features = (images[..., None] * planes + np.arange(planes)).reshape(8, -1)
    return Symmetries(features, np.column_stack([images, np.full(8, cells.size)]))


def declared_symmetries(first: GameState, to_frames: Callable[[Array, Array], Array]) -> Symmetries | None:
    """The identity and each of the game's `symmetry_maps`. `to_frames` is `ObjectGame.frames`."""
    shape = np.shape(first.observation())
    places = np.arange(np.prod(shape, dtype=int))
    images, actions = [places], [np.arange(first.actions)]
    for number, pair in enumerate(first.symmetry_maps()):
        name = f"{type(first).__name__}: entry {number} of symmetry_maps()"
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and callable(pair[0])):
            raise InputError(f"{name} must be a pair: a function of an observation, and a list of moves")
        image, moves = np.asarray(pair[0](places.reshape(shape).copy())), np.ravel(pair[1])
        if image.shape != shape or not np.array_equal(np.sort(image, axis=None), places):
            raise InputError(f"{name} has a function that does not only rearrange an array of shape {shape}")
        if not np.array_equal(np.sort(moves), actions[0]):
            raise InputError(f"{name} must list each move from 0 to {first.actions - 1} once")
        images.append(image.ravel())
        actions.append(moves.argsort())
    if len(images) == 1:
        return None
    # A frame has another layout than an observation, and more entries, which show the mover and stay where they are.
    sources = to_frames(np.array(images, np.float32) + 1, np.zeros(len(images))).reshape(len(images), -1).astype(int)
    place_in_frame = np.zeros(len(places) + 1, np.int64)
    place_in_frame[sources[0]] = np.arange(sources.shape[1])
    return Symmetries(np.where(sources, place_in_frame[sources], np.arange(sources.shape[1])), np.array(actions))


def tested_symmetries(game: Game, declared: Symmetries) -> Symmetries | None:
    """Play random games beside their images, and raise `InputError` where one is not the image of the other.

    A symmetry is left out if it cannot be tested so, because no game starts with the image of a starting position.
    """
    random = np.random.default_rng(0)
    kept = [0]  # the identity
    for index in range(1, len(declared.actions)):
        features, actions = declared.features[index], declared.actions[index]
        tested = [_play_with_image(game, index - 1, features, actions, random) for _ in range(GAMES)]
        if any(tested):
            kept.append(index)
    return Symmetries(declared.features[kept], declared.actions[kept]) if len(kept) > 1 else None


def _play_with_image(game: Game, number: int, features: Array, actions: Array, random: np.random.Generator) -> bool:
    """Play one game and its image. Returns whether any move could be compared."""
    states, images = game.initial(1), game.initial(1)
    moves: list[int] = []
    while len(moves) < MOVES:
        by_chance = (game.inspect(images).mover[0], game.inspect(states).mover[0]) == (GameState.CHANCE,) * 2
        seen = game.inspect(play_random(game, states, random))
        for _ in range(CHANCE_TRIES if by_chance else 1):
            drawn = play_random(game, images.copy(), random)
            mirrored = game.inspect(drawn)
            if _looks_like_image(seen, mirrored, features):
                break
        else:
            if by_chance or not moves:
                break
            raise _not_symmetric(game, number, moves, "the observations, the players to move or the results")
        if not np.array_equal(np.sort(seen.moves), np.sort(actions[mirrored.moves])):
            raise _not_symmetric(game, number, moves, "the legal moves")
        if seen.mover[0] == OVER:
            break
        image_move = random.choice(mirrored.moves, 1)
        moves.append(int(actions[image_move[0]]))
        states, images = game.play(states, actions[image_move]), game.play(drawn, image_move)
    return bool(moves)


def _looks_like_image(seen: Positions, mirrored: Positions, features: Array) -> bool:
    same_turn = (seen.mover[0], seen.score[0]) == (mirrored.mover[0], mirrored.score[0])
    return bool(same_turn and np.allclose(seen.observation.ravel()[features], mirrored.observation.ravel()))


def _not_symmetric(game: Game, number: int, moves: list[int], what: str) -> InputError:
    return InputError(
        f"{game.name}: entry {number} of symmetry_maps() is not a symmetry. After the moves {moves} and after their "
        f"images, {what} do not match"
    )
