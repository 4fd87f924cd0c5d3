"""AlphaZero with a small and a large network in one search (Lan et al., 2019)."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Literal

from msgspec import Meta
from torch import Tensor, nn

from protocol.algorithm import Add, Context, Explore, Job, Outcome, Read
from protocol.graphs import Graph
from protocol.tables import Batch, TableSpec
from repertory.algorithms.alphazero import LEARNED, TABLE, AlphaZero, AlphaZeroJob, AlphaZeroSettings
from repertory.search.game_model import GameModel
from repertory.search.graph import bare_policy
from repertory.search.policy import SearchPolicy
from repertory.search.second_opinion import SecondOpinion

SECOND_TABLE = "handed_on"


class MPVSettings(AlphaZeroSettings, frozen=True):
    large_body: Annotated[Literal["auto", "mlp", "resnet"], Meta(description="As `body`, for the large one.")] = "auto"
    large_blocks: Annotated[int, Meta(ge=0, le=100, description="As `blocks`.")] = 4
    large_width: Annotated[int, Meta(ge=0, le=16_384, description="As `width`.")] = 0
    large_share: Annotated[
        float,
        Meta(ge=0, le=1, description="Nodes that the large network evaluates for each simulation, beside the root."),
    ] = 0.125
    large_value_weight: Annotated[float, Meta(ge=0, le=1, description="Its weight in a value where both spoke.")] = 0.5
    large_prior_weight: Annotated[float, Meta(ge=0, le=1, description="Its weight in a prior where both spoke.")] = 1.0
    hand_on_every: Annotated[
        int, Meta(ge=1, le=1000, description="Every k-th batch of the small network also goes to the second table.")
    ] = 4
    large_capacity_share: Annotated[float, Meta(gt=0, le=1, description="That table's size, of the first's.")] = 1 / 3
    large_samples_per_insert: Annotated[float, Meta(gt=0, le=1000, description="That table's ratio.")] = 1.0
    play_with: Annotated[
        Literal["both", "small", "large"], Meta(description="The networks that search in evaluation and play.")
    ] = "both"


class MPV(AlphaZero[MPVSettings]):
    settings_type = MPVSettings
    scored_by = ("evaluation_simulations", "evaluation_rule", "play_with")

    def networks(self) -> nn.ModuleDict:
        settings = self.settings
        small = self.network(settings.body, settings.blocks, settings.width)
        large = self.network(settings.large_body, settings.large_blocks, settings.large_width)
        return nn.ModuleDict({"small": small, "large": large})

    def tables(self) -> dict[str, TableSpec]:
        first, settings, batch = super().tables()[TABLE], self.settings, self.run.learner.batch_size
        second = TableSpec(
            capacity=max(batch, round(first.capacity * settings.large_capacity_share)),
            min_size=batch,
            order=first.order,
            samples_per_insert=settings.large_samples_per_insert,
            slack=int(2 * self.run.learner.prefetch * batch / settings.large_samples_per_insert) + 1,
            max_bytes=int(first.max_bytes * settings.large_capacity_share),
            fields={name: first.fields[name] for name in LEARNED},
        )
        return {TABLE: first, SECOND_TABLE: second}

    def policy(self, networks: nn.ModuleDict, explore: Explore | None) -> SearchPolicy:
        settings = self.settings
        small, large = (self.inference(networks[name], explore) for name in ("small", "large"))
        alone = explore is None and settings.play_with != "both"
        model = GameModel(self.game, large if alone and settings.play_with == "large" else small)
        review = SecondOpinion(
            model, large, settings.large_share, settings.large_value_weight, settings.large_prior_weight
        )
        return SearchPolicy(model, self.game.actions, settings, explore, None if alone else review)

    def graphs(self, networks: nn.ModuleDict) -> dict[str, Graph]:
        """Each network alone, and the two as they are blended at a search's root."""
        settings = self.settings
        both = (settings.large_prior_weight, settings.large_value_weight)
        prior_weight, value_weight = {"both": both, "small": (0.0, 0.0), "large": (1.0, 1.0)}[settings.play_with]
        graphs = {
            name: bare_policy(self.task, lambda observation, own=network: own(observation[:, 0]))  # type: ignore[misc]
            for name, network in networks.items()
        }

        def act(observation: Tensor, legal: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            (_, *small), (_, *large) = (graphs[name].function(observation, legal) for name in ("small", "large"))
            first, second = (logits.masked_fill(~legal, -1e9).softmax(1) for logits, _ in (small, large))
            prior = first + prior_weight * (second - first)
            return prior.argmax(1), prior.clamp(min=1e-30).log(), small[1] + value_weight * (large[1] - small[1])

        return {"": replace(graphs["small"], function=act), **graphs}

    def jobs(self, networks: nn.ModuleDict) -> dict[str, Job]:
        small, large = (
            AlphaZeroJob(
                networks[name], self.game, self.settings, Read(table, self.run.learner.batch_size, LEARNED), f"{name}_"
            )
            for name, table in (("small", TABLE), ("large", SECOND_TABLE))
        )
        return {"small": HandingOn(small, self.settings.hand_on_every), "large": large}


class HandingOn:
    """A job that also sends every k-th of its batches to the second table."""

    def __init__(self, job: Job, every: int) -> None:
        self.reads, self.state = job.reads, job.state
        self._job, self._every, self._steps = job, every, 0

    def step(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Outcome:
        self._steps += 1
        writes = [] if self._steps % self._every else [Add(SECOND_TABLE, batches[TABLE].data)]
        return Outcome(self._job.step(batches, context).metrics, writes)
