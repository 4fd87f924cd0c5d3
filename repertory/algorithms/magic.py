"""MAGIC (Lee, Cai and Hsu, 2021): a generator learns the params with which a planner finds the highest value."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, cast

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.optim import Optimizer

from protocol.errors import InputError
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.clock import Clock
from protocol.interfaces.inputs import Input
from protocol.interfaces.job import Columns, Context, Loss, Outcome, Read, Update
from protocol.interfaces.task import Cut, Layout, Task
from protocol.interfaces.tensor_policy import Noise, Output, TensorPolicy
from protocol.settings import Section, Settings
from protocol.tables import Batch, Chunks, Field, TableSpec
from repertory.networks.bodies import Size
from repertory.networks.distributions import BetaBox, PowerSpherical
from repertory.networks.generator_critic import Critic, Generator, Sizes
from repertory.networks.normalizers import NormalizeObservations, NormalizeRewards, RewardNormalizer
from repertory.networks.optimizers import MuonScale, optimizers_for

TABLE = "experience"
DISTRIBUTIONS: dict[str, type[BetaBox | PowerSpherical]] = {"box": BetaBox, "sphere": PowerSpherical}
LOG_ALPHA_RANGE = (-15.0, 5.0)
Widths = Annotated[tuple[Size, ...], Meta(min_length=1)]


class MagicSettings(Section, frozen=True):
    params: Annotated[
        Literal["box", "sphere"],
        Meta(
            description="Whether each row of the action is a point within its bounds (`box`) or a unit vector "
            "(`sphere`)."
        ),
    ] = "box"
    interchangeable: Annotated[
        bool, Meta(description="The planner ignores the order of the action's rows, so the critic does too.")
    ] = False
    hidden: Annotated[Widths, Meta(description="Widths of the generator's and the critic's dense layers.")] = (
        128,
        128,
        128,
    )
    particle_hidden: Annotated[Widths, Meta(description="Widths of the dense layers that encode each particle.")] = (
        32,
    )
    value_scale: Annotated[
        float, Meta(gt=0, le=1e9, description="Factor on the planner's values, to bring them near 1 in size.")
    ] = 1.0
    gaussian_critic: Annotated[
        bool,
        Meta(
            description="Train the critic by the paper's Gaussian likelihood, which underrates rare large values. "
            "Otherwise by squared error."
        ),
    ] = False
    first_concentration: Annotated[
        float,
        Meta(gt=0, le=1e4, description="Concentration of the untrained generator's distribution. Higher is narrower."),
    ] = 10.0
    target_entropy: Annotated[
        Annotated[float, Meta(ge=-1e4, le=1e4)] | Literal["auto"],
        Meta(description="Target entropy of each row of the action. `auto`: -1 for each degree of freedom."),
    ] = "auto"
    first_alpha: Annotated[
        float, Meta(gt=0, le=100, description="Initial weight (alpha) of each row's entropy bonus.")
    ] = 0.01
    alpha_rate: Annotated[
        float, Meta(ge=0, le=1e4, description="Log-alpha learns at this multiple of the learning rate.")
    ] = 5.0
    normalize_observations: NormalizeObservations = True
    normalize_rewards: NormalizeRewards = True  # the planner's values, each a return of its own
    muon: MuonScale = 0.0  # for the critic only
    chunk_length: Annotated[
        int, Meta(ge=1, le=65_536, description="Planner calls that an actor makes between sends to replay.")
    ] = 8

    def distribution(self, outputs: Tensor) -> BetaBox | PowerSpherical:
        return DISTRIBUTIONS[self.params](outputs, self.first_concentration)


class Magic(Algorithm[MagicSettings]):
    """One step is one planner call: its action is the params, and `info["value"]` is the value that it found."""

    settings_type = MagicSettings
    mixed_precision = True
    continuous = True
    squashes_actions = True
    stateless = True
    info_keys = ("value",)
    in_reward_units = ("value_scale",)
    defaults: ClassVar[Mapping[str, Any]] = {
        "replay.capacity": 20_000,
        "learner.learning_rate": {"start": 3e-3, "end": 1e-4},
        "learner.precision": "float32",
        "learner.publish_every": 20,
        "stop.updates": 2_000,
    }

    def __init__(self, settings: MagicSettings, run: Settings, task: Task) -> None:
        super().__init__(settings, run, task)
        if not task.continuous:
            raise InputError(f"environment {task.name!r} has Discrete actions, and a planner's params are a Box")
        if task.history != 1 or len(task.frame.shape) != 1 or task.parts:
            raise InputError("a planner's observation is one vector: no image, and an env.history of 1")
        self.layout = task.layout or {"context": task.frame.shape}
        has_known_parts = set(self.layout) in ({"context"}, {"context", "state"})
        state_is_particles = "state" not in self.layout or len(self.layout["state"]) == 2
        if not (has_known_parts and state_is_particles):
            raise InputError(
                f"environment {task.name!r} must show a `context`, and may show a `state` of [particles, size]. "
                f"It shows {dict(self.layout)}"
            )
        if settings.params == "sphere" and task.action_shape[-1] < 2:
            raise InputError("algorithm.params is 'sphere', and a unit vector needs at least two numbers")

    @property
    def cut(self) -> Cut:
        return Cut(self.settings.chunk_length)

    def networks(self) -> nn.ModuleDict:
        settings = self.settings
        group_size = self.task.action_shape[-1]
        sizes = Sizes(
            context=math.prod(self.layout["context"]),
            particle=self.layout["state"][-1] if "state" in self.layout else 0,
            groups=self.task.actions // group_size,
            group_size=group_size,
            dtype=getattr(torch, self.task.frame.dtype),
            hidden=settings.hidden,
            particle_hidden=settings.particle_hidden,
        )
        generator = Generator(sizes, settings.normalize_observations)
        networks = nn.ModuleDict({"generator": generator, "critic": Critic(sizes, settings.interchangeable)})
        if settings.normalize_rewards:
            networks["value_scale"] = RewardNormalizer(gamma=0)
        return networks

    def tables(self) -> dict[str, TableSpec]:
        fields = {name: Field(self.task.frame.dtype, shape) for name, shape in self.layout.items()}
        fields |= {"params": Field("float32", (self.task.actions,)), "value": Field("float32")}
        return {TABLE: self.table(fields)}

    def tensor_policy(self, networks: nn.ModuleDict, exploring: bool) -> TensorPolicy:
        return MagicPolicy(networks, self.settings, self.layout)

    def record(self, chunks: Chunks) -> dict[str, Chunks]:
        """Store the planner calls, which are independent, as one chunk. The reward stands in for a missing value."""
        rows = {name: column[chunks.item] for name, column in chunks.rows.items()}
        value = np.where(np.isnan(rows["info/value"]), rows["reward"], rows["info/value"])
        experience = self.task.split(rows["observation"], self.layout) | {"params": rows["action"], "value": value}
        return {TABLE: Chunks(experience, per_chunk={"weights_version": chunks.per_chunk["weights_version"][:1]})}

    def jobs(self, networks: nn.ModuleDict) -> dict[str, "GeneratorCritic"]:
        read = Read(TABLE, self.run.learner.batch_size, [*self.layout, "params", "value"])
        return {"magic": GeneratorCritic(networks, self.settings, self.task, read)}


def value_scale(networks: nn.ModuleDict, settings: MagicSettings) -> Tensor | float:
    """The factor from a planner's value to what the critic predicts."""
    if not settings.normalize_rewards:
        return settings.value_scale
    return settings.value_scale / cast(RewardNormalizer, networks["value_scale"]).scale


class MagicPolicy(TensorPolicy):
    """Collects with uniform params until the first update, then with the generator's samples. Evaluates its mode.

    Its value is the one that the critic expects the planner to find with those params.
    """

    def __init__(self, networks: nn.ModuleDict, settings: MagicSettings, layout: Layout) -> None:
        super().__init__()
        self.networks = networks
        self._settings = settings
        self._layout = layout

    def forward(self, observation: Input, legal: Tensor | None, state: Tensor, noise: Noise | None) -> Output:
        assert isinstance(observation, Tensor)
        generator, layout = cast(Generator, self.networks["generator"]), self._layout
        sizes = [math.prod(shape) for shape in layout.values()]
        parts = dict(zip(layout, observation[:, -1].split_with_sizes(sizes, 1), strict=True))
        particles = parts["state"].reshape(-1, *layout["state"]) if "state" in parts else None
        inputs = generator.normalizer(parts["context"], particles)
        outputs = generator(*inputs)
        # A Beta's draw takes a varying count of random numbers. A discarded one must not depend on the observation.
        distribution = self._settings.distribution(outputs * generator.trained if noise else outputs)
        params = distribution.mode
        if noise:
            params = distribution.sample().where(generator.trained, distribution.uniform(params))

        def value() -> Tensor:
            mean: Tensor = self.networks["critic"](*inputs, params.flatten(1))[0]
            return mean / value_scale(self.networks, self._settings)

        return Output(params.flatten(1), estimates={"value": value})


class GeneratorCritic:
    """The learner's job. As in SAC, it updates the critic, then the generator, then the entropy weights (alphas)."""

    def __init__(self, networks: nn.ModuleDict, settings: MagicSettings, task: Task, read: Read) -> None:
        self._generator = cast(Generator, networks["generator"])
        self._critic = cast(Critic, networks["critic"])
        self._networks = networks
        self._settings = settings
        group_size = task.action_shape[-1]
        if settings.target_entropy == "auto":
            self._target_entropy: float = -DISTRIBUTIONS[settings.params].degrees_of_freedom(group_size)
        else:
            self._target_entropy = settings.target_entropy
        # For each row of the action: how far log-alpha has moved from its initial value, divided by `alpha_rate`.
        groups = task.actions // group_size
        self._alphas = nn.ParameterList([torch.zeros(groups, device=self._generator.trained.device)])
        self._alphas.starts_fresh = True  # type: ignore[assignment]  # a warm start begins at first_alpha
        critic_layers = (*self._critic.each, *self._critic.together)
        hidden = [layer.weight for layer in critic_layers if isinstance(layer, nn.Linear)]
        self._updates = {
            "critic": Update(self.critic_loss, optimizers_for(self._critic, hidden, settings.muon)),
            "generator": Update(self.generator_loss, optimizers_for(self._generator, hidden=[], muon=0)),
            "alpha": Update(self.alpha_loss, optimizers_for(self._alphas, hidden=[], muon=0)),
        }
        self.reads = {TABLE: read}
        self.state: dict[str, nn.Module | Optimizer] = {"alphas": self._alphas}
        for part, update in self._updates.items():
            for name, optimizer in update.optimizers.items():
                self.state[f"{part}-{name}"] = optimizer

    def step(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Outcome:
        data = dict(batches[TABLE].data)
        observed = (data["context"].flatten(1), data.get("state"))
        self._generator.normalizer.update(*observed, context)
        data["context"], particles = self._generator.normalizer(*observed)
        if particles is not None:
            data["state"] = particles
        if self._settings.normalize_rewards:
            zeros = torch.zeros_like(data["value"])
            cast(RewardNormalizer, self._networks["value_scale"]).update(data["value"], zeros, zeros.bool(), context)
        critic = context.apply(self._updates["critic"], data)
        generator = context.apply(self._updates["generator"], data)
        self._generator.trained.fill_(True)
        context.apply(self._updates["alpha"], generator.columns)
        return Outcome({"critic_loss": critic.total, **generator.metrics})

    def critic_loss(self, data: Columns, clock: Clock) -> Loss:
        """The squared error, or the Gaussian negative log-likelihood of the planner's value."""
        mean, sigma = self._critic(data["context"], data.get("state"), data["params"])
        error = value_scale(self._networks, self._settings) * data["value"] - mean
        losses = (error / sigma).square() / 2 + sigma.log() if self._settings.gaussian_critic else error.square() / 2
        return Loss(losses.mean())

    def generator_loss(self, data: Columns, clock: Clock) -> Loss:
        """The generator maximises the critic's mean, plus the entropy bonus."""
        inputs = (data["context"], data.get("state"))
        distribution = self._settings.distribution(self._generator(*inputs))
        entropy = distribution.entropy().mean(0)
        alpha = self._log_alpha().detach().clamp(*LOG_ALPHA_RANGE).exp()
        predicted = self._critic(*inputs, distribution.sample().flatten(1))[0].mean()
        metrics = {
            "predicted": predicted / value_scale(self._networks, self._settings),
            "entropy": entropy.mean(),
            "alpha": alpha.mean(),
        }
        return Loss(-predicted - (alpha * entropy).sum(), metrics, {"entropy": entropy})

    def alpha_loss(self, data: Columns, clock: Clock) -> Loss:
        """Steers the `entropy` of each row of the action to its target."""
        log_alpha = self._log_alpha()
        # The penalty on leaving the range keeps an unreachable target entropy from driving log-alpha to infinity.
        out_of_range = log_alpha - log_alpha.clamp(*LOG_ALPHA_RANGE)
        return Loss((log_alpha * (data["entropy"] - self._target_entropy) + out_of_range.square()).sum())

    def _log_alpha(self) -> Tensor:
        return cast(Tensor, math.log(self._settings.first_alpha) + self._settings.alpha_rate * self._alphas[0])
