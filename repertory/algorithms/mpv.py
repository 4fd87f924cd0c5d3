"""Multiple Policy Value MCTS (Lan et al., 2019): AlphaZero with a small and a large network in one search."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Literal

from msgspec import Meta
from torch import Tensor, nn

from protocol.interfaces.graphs import Graph
from protocol.interfaces.job import Add, Context, Job, Outcome, Read
from protocol.interfaces.policy import Explore
from protocol.tables import Batch, TableSpec
from repertory.algorithms.alphazero import TABLE, AlphaZero, AlphaZeroJob, AlphaZeroSettings
from repertory.networks.distributions import ILLEGAL_LOGIT
from repertory.search.game_model import GameModel
from repertory.search.graph import bare_policy
from repertory.search.policy import SearchPolicy
from repertory.search.second_opinion import SecondOpinion

LARGE_TABLE = "handed_on"  # the large network's replay table, which the small network's job fills


class MPVSettings(AlphaZeroSettings, frozen=True):
    large_body: Annotated[str, Meta(description="The large network's body. It takes the same values as `body`.")] = (
        "auto"
    )
    large_blocks: Annotated[
        int, Meta(ge=0, le=100, description="Number of the large network's residual blocks. 0: sized from the game.")
    ] = 4
    large_width: Annotated[
        int, Meta(ge=0, le=16_384, description="Channels or units of the large network. 0: sized from the game.")
    ] = 0
    large_share: Annotated[
        float,
        Meta(ge=0, le=1, description="Nodes that the large network evaluates per simulation, in addition to the root."),
    ] = 0.125
    large_value_weight: Annotated[
        float,
        Meta(ge=0, le=1, description="Weight of the large network's value at nodes that both networks evaluated."),
    ] = 0.5
    large_prior_weight: Annotated[
        float,
        Meta(ge=0, le=1, description="Weight of the large network's prior at nodes that both networks evaluated."),
    ] = 1.0
    hand_on_every: Annotated[
        int,
        Meta(ge=1, le=1000, description="Copy every k-th batch of the small network to the large network's table."),
    ] = 4
    large_capacity_share: Annotated[
        float, Meta(gt=0, le=1, description="Capacity of the large network's table, as a fraction of the main table's.")
    ] = 1 / 3
    large_samples_per_insert: Annotated[
        float, Meta(gt=0, le=1000, description="Items sampled per item inserted in the large network's table.")
    ] = 1.0
    play_with: Annotated[
        Literal["both", "small", "large"], Meta(description="The networks that search in evaluation and play.")
    ] = "both"


class MPV(AlphaZero[MPVSettings]):
    """The small network runs the simulations, and the large one re-evaluates the most visited nodes.

    The small network learns from self-play, and the large one from a fraction of the small one's batches.
    """

    settings_type = MPVSettings
    scored_by = ("evaluation_simulations", "evaluation_rule", "play_with")

    def networks(self) -> nn.ModuleDict:
        settings = self.settings
        small = self.network(settings.body, settings.blocks, settings.width)
        large = self.network(settings.large_body, settings.large_blocks, settings.large_width)
        return nn.ModuleDict({"small": small, "large": large})

    def tables(self) -> dict[str, TableSpec]:
        settings = self.settings
        batch_size = self.run.learner.batch_size
        main = super().tables()[TABLE]
        large = TableSpec(
            capacity=max(batch_size, round(main.capacity * settings.large_capacity_share)),
            min_size=batch_size,
            order=main.order,
            samples_per_insert=settings.large_samples_per_insert,
            # The rate limiter leaves room for the batches that the learner prefetches.
            slack=int(2 * self.run.learner.prefetch * batch_size / settings.large_samples_per_insert) + 1,
            max_bytes=int(main.max_bytes * settings.large_capacity_share),
            fields=self.fields,
        )
        return {TABLE: main, LARGE_TABLE: large}

    def policy(self, networks: nn.ModuleDict, explore: Explore | None) -> SearchPolicy:
        settings = self.settings
        if explore is None and settings.play_with != "both":
            model = GameModel(self.game, self.inference(networks[settings.play_with], explore))
            return SearchPolicy(model, self.task, settings, explore)
        model = GameModel(self.game, self.inference(networks["small"], explore))
        large = self.inference(networks["large"], explore)
        second_opinion = SecondOpinion(
            model, large, settings.large_share, settings.large_value_weight, settings.large_prior_weight
        )
        return SearchPolicy(model, self.task, settings, explore, second_opinion)

    def graphs(self, networks: nn.ModuleDict) -> dict[str, Graph]:
        """Each network alone, and the two blended as they are at a search's root."""
        settings = self.settings
        if settings.play_with == "both":
            prior_weight, value_weight = settings.large_prior_weight, settings.large_value_weight
        else:
            prior_weight = value_weight = 1.0 if settings.play_with == "large" else 0.0
        small = bare_policy(self.task, lambda observation: networks["small"](observation[:, 0]))
        large = bare_policy(self.task, lambda observation: networks["large"](observation[:, 0]))

        def blended(observation: Tensor, legal: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            _, small_logits, small_value = small.function(observation=observation, legal=legal)
            _, large_logits, large_value = large.function(observation=observation, legal=legal)
            small_prior = small_logits.masked_fill(~legal, ILLEGAL_LOGIT).softmax(1)
            large_prior = large_logits.masked_fill(~legal, ILLEGAL_LOGIT).softmax(1)
            prior = small_prior + prior_weight * (large_prior - small_prior)
            value = small_value + value_weight * (large_value - small_value)
            return prior.argmax(1), prior.clamp(min=1e-30).log(), value

        return {"": replace(small, function=blended), "small": small, "large": large}

    def jobs(self, networks: nn.ModuleDict) -> dict[str, Job]:
        def job(name: str, table: str) -> AlphaZeroJob:
            read = Read(table, self.run.learner.batch_size, list(self.fields))
            return AlphaZeroJob(networks[name], self.game, self.settings, read, prefix=f"{name}_")

        return {
            "small": BatchForwardingJob(job("small", TABLE), self.settings.hand_on_every),
            "large": job("large", LARGE_TABLE),
        }


class BatchForwardingJob:
    """Wraps the small network's job, and adds one in `every` of its batches to the large network's table."""

    def __init__(self, job: Job, every: int) -> None:
        self.reads = job.reads
        self.state = job.state
        self._job = job
        self._every = every
        self._steps = 0

    def step(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Outcome:
        self._steps += 1
        writes = []
        if self._steps % self._every == 0:
            writes.append(Add(LARGE_TABLE, batches[TABLE].data))
        return Outcome(self._job.step(batches, context).metrics, writes)
