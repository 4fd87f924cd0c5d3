"""The search loop, and its settings: select, expand and back up, for all games at once."""

from typing import Annotated, Literal, NamedTuple, Protocol

import numpy as np
from msgspec import Meta

from protocol.interfaces.game import Game
from protocol.interfaces.task import Situation
from protocol.settings import Schedule, Section
from protocol.transport.packing import Array
from repertory.search.rules import Rule, halving_schedule, policy_output, select
from repertory.search.tree import Nodes, Tree

MAX_SIMULATIONS = 100_000


class SearchSettings(Section, frozen=True):
    simulations: Annotated[int, Meta(ge=1, le=MAX_SIMULATIONS, description="Simulations per move in self-play.")] = 16
    evaluation_simulations: Annotated[
        int,
        Meta(
            ge=0,
            le=MAX_SIMULATIONS,
            description="Simulations per move in evaluation and play. 0: the network's policy, without a search.",
        ),
    ] = 100
    rule: Annotated[Literal["gumbel", "puct"], Meta(description="The search's selection rule in self-play.")] = "gumbel"
    evaluation_rule: Annotated[
        Literal["gumbel", "puct"], Meta(description="The search's selection rule in evaluation and play.")
    ] = "puct"
    candidates: Annotated[
        int, Meta(ge=1, le=256, description="Gumbel: number of root moves that sequential halving starts with.")
    ] = 8
    value_scale: Annotated[
        float, Meta(ge=0, le=100, description="Gumbel: c_scale, the weight of Q-values against the prior's logits.")
    ] = 0.3
    exploration: Annotated[
        float, Meta(ge=0, le=1000, description="PUCT: c_puct, the weight of the prior against Q-values.")
    ] = 1.25
    noise_share: Annotated[
        float, Meta(ge=0, le=1, description="PUCT: fraction of the root's prior that is Dirichlet noise in self-play.")
    ] = 0.25
    noise_concentration: Annotated[
        float, Meta(gt=0, le=1e6, description="PUCT: the Dirichlet noise's alpha, times the number of legal moves.")
    ] = 10.0
    temperature: Annotated[
        Schedule, Meta(description="Temperature for sampling moves in self-play. For Gumbel, the scale of its noise.")
    ] = Schedule(start=1.0, end=1.0)
    temperature_moves: Annotated[
        int, Meta(ge=0, description="Moves of each game after which the temperature drops to 0. 0: it never drops.")
    ] = 0
    quantize: Annotated[
        bool, Meta(description="On a CPU, self-play runs the network's convolutions in 8-bit integers.")
    ] = False


class Model(Protocol):
    """What a search plans in: the game's own rules for AlphaZero, or a learned model for MuZero."""

    def root(self, situation: Situation, random: np.random.Generator) -> Tree:
        """Start a search: return a tree with one root for each environment."""

    def expand(self, parents: Array, moves: Array) -> Nodes:
        """The nodes that `moves` lead to from `parents`, both [n]. They take the next node numbers, in this order."""


class SearchExtension(Protocol):
    """Adjusts a tree's values and priors while it grows, and keeps any statistics of its own beside the tree."""

    def start(self, tree: Tree) -> None:
        """Called at the start of each search, when the tree has only its roots."""

    def back_up(self, tree: Tree, leaf_edges: Array) -> None:
        """Called in each round in place of `tree.back_up`, which it must call."""


class Result(NamedTuple):
    move: Array  # [games]
    policy: Array  # [games, actions], the policy target
    value: Array  # [games], the root's value under that policy


def value_bound(game: Game | None) -> float:
    """The `Tree.bound` for a game: 1 if two players are rewarded only at the end, and otherwise infinite.

    With intermediate rewards, or a single player's arbitrary scale, the search has to find the range of values itself.
    """
    if game and game.pays_at_end and game.players == 2:
        return 1.0
    return np.inf


def search(
    model: Model,
    tree: Tree,
    settings: SearchSettings,
    actions: int,
    random: np.random.Generator,
    temperature: Array | None = None,
    extension: SearchExtension | None = None,
) -> Result:
    """Grow a tree that has only its roots, and choose a move in each game.

    With a `temperature`, [games], this is self-play's search, with exploration noise. Without, it is evaluation's.
    """
    self_play = temperature is not None
    gumbel = (settings.rule if self_play else settings.evaluation_rule) == "gumbel"
    simulations = settings.simulations if self_play else settings.evaluation_simulations
    rule = Rule(gumbel, settings.exploration, settings.value_scale, tree.bound, simulations)
    schedule = halving_schedule(settings.candidates if gumbel else 0, simulations)
    root_edges = tree.edges[: tree.root_edges].copy()
    if temperature is None:
        noise = np.zeros(len(root_edges))
    else:
        noise = random.gumbel(size=len(root_edges)) * temperature[root_edges["parent"]]
    if extension:
        extension.start(tree)
    if self_play and not gumbel:
        _add_dirichlet_noise(tree, settings, random)

    while True:
        leaf_edges = select(tree.nodes, tree.edges, tree.games, rule, schedule, noise)
        if not len(leaf_edges):
            break
        unexpanded = leaf_edges[tree.edges["child"][leaf_edges] < 0]
        if len(unexpanded):
            tree.add(unexpanded, model.expand(tree.edges["parent"][unexpanded], tree.edges["move"][unexpanded]))
        if extension:
            extension.back_up(tree, leaf_edges)
        else:
            tree.back_up(leaf_edges)

    move, value, probabilities = policy_output(tree.nodes, tree.edges, tree.games, rule, noise)
    policy = np.zeros((len(move), actions), np.float32)
    policy[root_edges["parent"], root_edges["move"]] = probabilities
    return Result(move, policy, value)


def _add_dirichlet_noise(tree: Tree, settings: SearchSettings, random: np.random.Generator) -> None:
    """Mix Dirichlet noise into each root's priors. Gamma variables, normalised within each game, are Dirichlet."""
    games = tree.edges["parent"][: tree.root_edges]
    priors = tree.edges["prior"][: tree.root_edges]
    legal_moves = np.bincount(games)[games]
    draws = random.gamma(settings.noise_concentration / legal_moves) + 1e-12
    noise = draws / np.bincount(games, draws)[games]
    priors += settings.noise_share * (noise - priors)
