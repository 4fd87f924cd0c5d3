"""Board games that can be worked out by hand, and helpers to search them. Their ids start with `boards:`."""

import numpy as np
from harness import ROOT, build_algorithm
from torch import nn

import repertory
from actors.environments.boards import situation_of
from actors.environments.registry import find_game
from protocol.settings import EnvSettings
from repertory._launch.config import read_settings
from repertory.search.game_model import GameModel
from repertory.search.loop import SearchSettings, search

EXAMPLES = ROOT / "examples"
TINY = {
    "env.id": "openspiel:tic_tac_toe",
    "algorithm.simulations": 4,
    "algorithm.evaluation_simulations": 4,
    "algorithm.blocks": 1,
    "algorithm.width": 16,
    "actors.environments": 8,
    "actors.opening_moves": 0,
    "replay.min_size": 50,
    "learner.batch_size": 16,
    "learner.device": "cpu",
    "evaluation.episodes": 0,
    "stop.minutes": 0,
}


class Gamble(repertory.GameState):
    """Move 0 is a sure 0.5. Move 1 gives +1 with probability 0.9, and otherwise -1."""

    actions, players = 2, 1

    def __init__(self):
        self.moves = []

    def current_player(self):
        return self.CHANCE if self.moves else 0

    def legal_actions(self):
        return [0, 1]

    def chance_outcomes(self):
        return [(0, 0.9), (1, 0.1)]

    def apply_action(self, action):
        self.moves.append(action)

    def is_terminal(self):
        return self.moves not in ([], [1])

    def returns(self):
        return [{(0,): 0.5, (1, 0): 1, (1, 1): -1}[tuple(self.moves)]]

    def observation(self):
        return [0]


class Endless(repertory.GameState):
    """Two players pass for ever, unless `fault` names a way to break the rules."""

    actions = 2

    def __init__(self, fault=""):
        self.fault = fault
        self.moves = [0]  # a count in a list, so that a shallow copy would share it

    def current_player(self):
        return 2 if self.fault == "player" else self.moves[0] % 2

    def legal_actions(self):
        return {"stuck": [], "range": [2]}.get(self.fault, [0, 1])

    def apply_action(self, action):
        self.moves[0] += 1
        if self.fault == "luck":
            self.moves[0] += np.random.default_rng().integers(10**6)

    def is_terminal(self):
        return self.fault in ("sum", "large") and self.moves[0] == 3

    def returns(self):
        return [1, 1] if self.fault == "sum" else [2, -2]

    def observation(self):
        return {"shape": [0] * (1 + self.moves[0]), "nan": [np.nan]}.get(self.fault, [self.moves[0] % 1009])

    def clone(self):
        return self if self.fault == "alias" else super().clone()


class Flat(nn.Flatten):
    """The simplest body that a user could write."""

    def __init__(self, shape):
        super().__init__()


def game_of(name, **kwargs):
    """The game with this `module:Class` id, or OpenSpiel's game of this name."""
    return find_game(EnvSettings(id=name if ":" in name else f"openspiel:{name}", kwargs=kwargs))


def after(game, moves):
    """The state that these moves lead to from the start."""
    state = game.new_state()
    for move in moves:
        state.apply_action(move)
    return state


def uniform(game):
    """A stand-in for a network, which gives a uniform policy and the value 0."""
    return lambda frames: (np.zeros((len(frames), game.actions)), np.zeros(len(frames)))


def scrambled(game):
    """A stand-in for a network: a fixed, arbitrary function of the position, which makes ties unlikely."""
    weights = np.random.default_rng(0).normal(size=(np.prod(game.frame.shape), game.actions + 1))

    def evaluate(frames):
        outputs = np.sin(frames.reshape(len(frames), -1) @ weights)
        return outputs[:, 1:], 0.8 * outputs[:, 0]

    return evaluate


def searched(game, states, evaluate=None, rule="puct", simulations=800, temperature=None, extend=None, **settings):
    """Search from `states`, and return the result and the tree. `extend` builds a search extension from the model."""
    model = GameModel(game, evaluate or uniform(game))
    extension = extend(model) if extend else None
    random = np.random.default_rng(0)
    settings = SearchSettings(
        rule=rule, evaluation_rule=rule, simulations=max(1, simulations), evaluation_simulations=simulations, **settings
    )
    roots = game.adopt(states)
    tree = model.root(situation_of(game, roots, game.inspect(roots), np.ones(len(roots), bool)), random)
    temperature = None if temperature is None else np.full(len(states), temperature)
    return search(model, tree, settings, game.actions, random, temperature, extension), tree


def tiny_algorithm(changes=None, preset="alphazero"):
    return build_algorithm(read_settings(preset, TINY | (changes or {})))


def train_tiny(out, changes=None, preset="alphazero", **options):
    """Train for 40 updates on tic-tac-toe, serially, unless `changes` or `options` say otherwise."""
    settings = TINY | {"stop.updates": 40} | (changes or {})
    return repertory.train(preset, out=out, settings=settings, **{"serial": True} | options)


class Corners(repertory.GameState):
    """Two players take cells of a 3x4 board, and whoever first has two corners wins. With `luck`, chance blocks one.

    It declares the mirror image, with `moves` in place of the true images of the moves.
    """

    actions = 12

    def __init__(self, moves=(3, 2, 1, 0, 7, 6, 5, 4, 11, 10, 9, 8), goals=(0, 3, 8, 11), luck=False, taken=()):
        self.moves, self.goals, self.luck = moves, list(goals), luck
        self.cells = np.zeros((3, 12))  # each player's, and the blocked ones
        self.cells[2, list(taken)] = 1

    def current_player(self):
        return self.CHANCE if self.luck else int(self.cells[:2].sum()) % 2

    def legal_actions(self):
        return np.flatnonzero(self.cells.sum(0) == 0).tolist()

    def chance_outcomes(self):
        return [(cell, 1 / 12) for cell in range(12)]

    def apply_action(self, action):
        self.cells[2 if self.luck else self.current_player(), action] = 1
        self.luck = False

    def is_terminal(self):
        return any(self.returns()) or not self.legal_actions()

    def returns(self):
        first, second = (self.cells[:2, self.goals].sum(1) >= 2).tolist()
        return [first - second, second - first]

    def observation(self):
        return self.cells.reshape(3, 3, 4)

    def symmetry_maps(self):
        return [(lambda planes: planes[:, :, ::-1], self.moves)]
