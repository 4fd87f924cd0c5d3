"""Behaviour cloning (Pomerleau, 1991): a policy learns to give a data set's actions the highest likelihood.

Its layers have the names of PPO's, so that `--init-from` starts PPO with the cloned policy and its normaliser.
"""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, ClassVar, cast

import torch
from msgspec import Meta
from torch import Tensor, nn

from repertory.extend import (
    ActionHead,
    Algorithm,
    Chunks,
    Context,
    Cut,
    Decision,
    Explore,
    Graph,
    LossJob,
    NormalizedBodySettings,
    Prediction,
    Read,
    Situation,
    TableSpec,
    Task,
    legal_input,
    network_input,
    seen_ports,
)

TABLE = "steps"
CHUNK_LENGTH = 1000


class BCSettings(NormalizedBodySettings, frozen=True):
    std: Annotated[
        float,
        Meta(
            gt=0,
            le=100,
            description="Standard deviation of continuous actions, whose bounds are -1 and 1. It is not learned, as a "
            "deterministic expert would drive it to 0, and PPO could not go on from there.",
        ),
    ] = 0.2
    entropy_bonus: Annotated[
        float,
        Meta(ge=0, le=1000, description="Weight of the bonus for the policy's entropy, which leaves PPO some to use."),
    ] = 0.0

    def __post_init__(self) -> None:
        if self.normalize_rewards:
            raise ValueError("normalize_rewards has no effect, as cloning uses no rewards")


class BCNetwork(nn.Module):
    def __init__(self, task: Task, settings: BCSettings) -> None:
        super().__init__()
        self._task = task
        self.normalizer = settings.observation_normalizer(task)
        self.body = settings.body_for(task)
        self.head = ActionHead(task, self.body.features, settings.std)
        if self.head.log_std is not None:
            self.head.log_std.requires_grad_(False)

    def forward(self, source: Situation | Mapping[str, Tensor]) -> Any:
        """The distribution over actions, for a policy's input, a batch's data or a graph's ports."""
        device = next(self.parameters()).device
        legal = legal_input(source, device) if isinstance(source, Situation) else source.get("legal")
        return self.head(self.body(self.normalizer(network_input(self._task, source, device))), legal)


class BC(Algorithm[BCSettings]):
    settings_type = BCSettings
    continuous = True
    takes_heads = True
    stateless = True
    imitates = True
    samples = True
    defaults: ClassVar[Mapping[str, Any]] = {
        "algorithm.hidden": [64, 64],  # these three are PPO's
        "algorithm.activation": "tanh",
        "algorithm.normalize_observations": True,
        "actors.count": 0,
        "replay.min_size": 1,
        "replay.samples_per_insert": 0,
        "learner.batch_size": 256,
        "learner.learning_rate": {"start": 3e-3, "end": 0},
        "evaluation.share": 0.05,
        "stop.updates": 5_000,
    }

    @property
    def cut(self) -> Cut:
        return Cut(CHUNK_LENGTH, before=self.task.history - 1)

    def networks(self) -> nn.ModuleDict:
        return nn.ModuleDict({"network": BCNetwork(self.task, self.settings)})

    def tables(self) -> dict[str, TableSpec]:
        return {TABLE: self.table(self.task.row_fields())}

    def policy(self, networks: nn.ModuleDict, explore: Explore | None) -> "BCPolicy":
        return BCPolicy(networks["network"], exploring=explore is not None)

    def record(self, chunks: Chunks) -> dict[str, Chunks]:
        return {TABLE: chunks}

    def jobs(self, networks: nn.ModuleDict) -> dict[str, LossJob]:
        network = cast(BCNetwork, networks["network"])

        def loss(data: dict[str, Tensor], context: Context) -> Tensor:
            network.normalizer.update(network_input(self.task, data), context)
            distribution = network(data)
            objective = (
                distribution.log_probability(data["action"]) + self.settings.entropy_bonus * distribution.entropy()
            )
            return -torch.mean(objective)

        fields = ["action", "legal"] if self.task.masked else ["action"]
        read = Read(TABLE, self.run.learner.batch_size, fields, self.task.observation_windows())
        return {"network": LossJob(network, read, loss)}

    def graphs(self, networks: nn.ModuleDict) -> dict[str, Graph]:
        def act(sample: bool, **ports: Tensor) -> list[Tensor]:
            distribution = networks["network"](ports)
            return [distribution.sample() if sample else distribution.mode()]

        return {"": Graph(partial(act, False), seen_ports(self.task), {"action": ""}, sampled=partial(act, True))}


class BCPolicy:
    """Takes the most likely action, or while exploring samples one."""

    def __init__(self, network: nn.Module, exploring: bool) -> None:
        self._network = network
        self._exploring = exploring

    def act(self, situation: Situation, progress: float) -> Decision:
        distribution = self._network(situation)
        return Decision((distribution.sample() if self._exploring else distribution.mode()).cpu().numpy())

    def predict(self, situation: Situation) -> Prediction:
        return Prediction(self._network(situation).probabilities())
