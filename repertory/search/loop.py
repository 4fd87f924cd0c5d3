"""The search: select, expand, back up, for all games at once."""

from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple, Protocol

import numpy as np
from msgspec import Meta

from protocol.game import Game
from protocol.settings import Schedule, Section
from protocol.task import Situation
from protocol.transport.packing import Array
from repertory.search.rules import Rule, halving_schedule, policy_output, select
from repertory.search.tree import Nodes, Tree

MAX_SIMULATIONS = 100_000


class SearchSettings(Section, frozen=True):
    simulations: Annotated[int, Meta(ge=1, le=MAX_SIMULATIONS, description="For each move of self-play.")] = 16
    evaluation_simulations: Annotated[
        int, Meta(ge=0, le=MAX_SIMULATIONS, description="For each move in evaluation and play. 0: the bare network.")
    ] = 100
    rule: Annotated[Literal["gumbel", "puct"], Meta(description="How self-play searches.")] = "gumbel"
    evaluation_rule: Annotated[Literal["gumbel", "puct"], Meta(description="How evaluation and play search.")] = "puct"
    candidates: Annotated[int, Meta(ge=1, le=256, description="Gumbel: moves that sequential halving starts with.")] = 8
    value_scale: Annotated[float, Meta(ge=0, le=100, description="Gumbel: values' weight against the prior.")] = 0.3
    exploration: Annotated[float, Meta(ge=0, le=1000, description="PUCT: the prior's weight against values.")] = 1.25
    noise_share: Annotated[float, Meta(ge=0, le=1, description="PUCT: Dirichlet noise in the root's prior.")] = 0.25
    noise_concentration: Annotated[
        float, Meta(gt=0, le=1e6, description="PUCT: that noise's alpha, times the number of legal moves.")
    ] = 10.0
    temperature: Annotated[
        Schedule, Meta(description="Of the choice of a move in self-play. For Gumbel, the scale of its noise.")
    ] = Schedule(start=1.0, end=1.0)
    temperature_moves: Annotated[
        int, Meta(ge=0, description="After this many moves of a game, the temperature is 0. 0: never.")
    ] = 0


class Model(Protocol):
    def root(self, situation: Situation, random: np.random.Generator) -> Tree:
        """Start a search: a tree with a root for each environment."""

    def expand(self, parents: Array, moves: Array) -> Nodes:
        """The nodes that these moves lead to. They take the next numbers, in this order."""


class Result(NamedTuple):
    move: Array  # [games]
    policy: Array  # [games, actions], the target
    value: Array  # [games], of that policy


def value_bound(game: Game | None) -> float:
    """With rewards on the way, or one player's arbitrary scale, the range of values is learnt as they come."""
    return 1.0 if game and game.pays_at_end and game.players == 2 else np.inf


def search(
    model: Model,
    tree: Tree,
    settings: SearchSettings,
    actions: int,
    random: np.random.Generator,
    temperature: Array | None = None,
    review: Callable[[Tree, int], None] | None = None,
) -> Result:
    """Grow a tree that has only its roots. With a `temperature`, [games], it is self-play's search; else evaluation's.

    `review` is called at the start and after each round, with the number of rounds done.
    """
    playing = temperature is not None
    gumbel = (settings.rule if playing else settings.evaluation_rule) == "gumbel"
    simulations = settings.simulations if playing else settings.evaluation_simulations
    rule = Rule(gumbel, settings.exploration, settings.value_scale, tree.bound, simulations)
    schedule = halving_schedule(settings.candidates if gumbel else 0, simulations)
    roots = tree.edges[: tree.root_edges].copy()
    noise = (
        np.zeros(len(roots)) if temperature is None else random.gumbel(size=len(roots)) * temperature[roots["parent"]]
    )
    if review:
        review(tree, 0)
    if playing and not gumbel:
        _add_dirichlet(tree, settings, random)

    rounds = 0
    while len(ends := select(tree.nodes, tree.edges, tree.games, rule, schedule, noise)):
        if len(new := ends[tree.edges["child"][ends] < 0]):
            tree.add(new, model.expand(tree.edges["parent"][new], tree.edges["move"][new]))
        tree.back_up(ends)
        rounds += 1
        if review:
            review(tree, rounds)

    move, value, weights = policy_output(tree.nodes, tree.edges, tree.games, rule, noise)
    policy = np.zeros((len(move), actions), np.float32)
    policy[roots["parent"], roots["move"]] = weights
    return Result(move, policy, value)


def _add_dirichlet(tree: Tree, settings: SearchSettings, random: np.random.Generator) -> None:
    games, priors = tree.edges["parent"][: tree.root_edges], tree.edges["prior"][: tree.root_edges]
    draws = random.gamma(settings.noise_concentration / np.bincount(games)[games]) + 1e-12
    priors += settings.noise_share * (draws / np.bincount(games, draws)[games] - priors)
