"""MAGIC (Lee, Cai and Hsu, 2021): a generator learns the params with which a planner finds the highest value."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, cast

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.optim import Optimizer

from protocol.algorithm import Algorithm, Context, Decision, Explore, Outcome, Prediction, Read
from protocol.errors import InputError
from protocol.graphs import Graph, seen_ports
from protocol.settings import Section, Settings
from protocol.tables import Batch, Chunks, Field, TableSpec
from protocol.task import Cut, Situation, Task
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
        if task.history != 1 or len(task.frame.shape) != 1:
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

    def policy(self, networks: nn.ModuleDict, explore: Explore | None) -> "MagicPolicy":
        return MagicPolicy(networks, self, explore is not None)

    def record(self, chunks: Chunks) -> dict[str, Chunks]:
        """Store the planner calls, which are independent, as one chunk. The reward stands in for a missing value."""
        rows = {name: column[chunks.item] for name, column in chunks.rows.items()}
        value = np.where(np.isnan(rows["info/value"]), rows["reward"], rows["info/value"])
        experience = self.task.split(rows["observation"], self.layout) | {"params": rows["action"], "value": value}
        return {TABLE: Chunks(experience, per_chunk={"weights_version": chunks.per_chunk["weights_version"][:1]})}

    def jobs(self, networks: nn.ModuleDict) -> dict[str, "GeneratorCritic"]:
        read = Read(TABLE, self.run.learner.batch_size, [*self.layout, "params", "value"])
        return {"magic": GeneratorCritic(networks, self.settings, self.task, read)}

    def propose(self, generator: Generator, observation: Tensor) -> BetaBox | PowerSpherical:
        """Return the generator's distribution over params, for flat observations of [batch, 1, size]."""
        return self.settings.distribution(generator(*self.inputs(generator, observation)))

    def inputs(self, generator: Generator, observation: Tensor) -> tuple[Tensor, Tensor | None]:
        """Split flat observations into the normalised context and state that both networks take."""
        sizes = [math.prod(shape) for shape in self.layout.values()]
        parts = dict(zip(self.layout, observation[:, -1].split_with_sizes(sizes, 1), strict=True))
        state = parts["state"].reshape(-1, *self.layout["state"]) if "state" in parts else None
        return cast(tuple[Tensor, Tensor | None], generator.normalizer(parts["context"], state))

    def graphs(self, networks: nn.ModuleDict) -> dict[str, Graph]:
        def act(observation: Tensor) -> list[Tensor]:
            return [self.propose(cast(Generator, networks["generator"]), observation).mode]

        return {"": Graph(act, seen_ports(self.task), {"action": ""})}


class MagicPolicy:
    """Collects with uniform params until the first update, then with the generator's samples. Evaluates its mode."""

    def __init__(self, networks: nn.ModuleDict, algorithm: Magic, exploring: bool) -> None:
        self._networks = networks
        self._generator = cast(Generator, networks["generator"])
        self._algorithm = algorithm
        self._exploring = exploring

    def act(self, situation: Situation, progress: float) -> Decision:
        observation = torch.from_numpy(situation.observation).to(self._generator.trained.device)
        distribution = self._algorithm.propose(self._generator, observation)
        if not self._exploring:
            params = distribution.mode
        elif self._generator.trained:
            params = distribution.sample()
        else:
            params = distribution.uniform(distribution.mode)
        return Decision(params.flatten(1).cpu().numpy())

    def predict(self, situation: Situation) -> Prediction:
        """The value is the one that the critic expects the planner to find with the generator's mode."""
        settings = self._algorithm.settings
        inputs = self._algorithm.inputs(self._generator, torch.from_numpy(situation.observation))
        params = settings.distribution(self._generator(*inputs)).mode
        mean, _ = self._networks["critic"](*inputs, params.flatten(1))
        scale = cast(RewardNormalizer, self._networks["value_scale"]).scale if settings.normalize_rewards else 1.0
        return Prediction(value=mean * scale / settings.value_scale)


class GeneratorCritic:
    """The learner's job. As in SAC, it updates the critic, then the generator, then the entropy weights (alphas)."""

    def __init__(self, networks: nn.ModuleDict, settings: MagicSettings, task: Task, read: Read) -> None:
        self._generator = cast(Generator, networks["generator"])
        self._critic = cast(Critic, networks["critic"])
        self._values = cast(RewardNormalizer, networks["value_scale"]) if settings.normalize_rewards else None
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
        self._optimizers = {
            "critic": optimizers_for(self._critic, hidden, settings.muon),
            "generator": optimizers_for(self._generator, hidden=[], muon=0),
            "alpha": optimizers_for(self._alphas, hidden=[], muon=0),
        }
        self.reads = {TABLE: read}
        self.state: dict[str, nn.Module | Optimizer] = {"alphas": self._alphas}
        for part, optimizers in self._optimizers.items():
            for name, optimizer in optimizers.items():
                self.state[f"{part}-{name}"] = optimizer

    def step(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Outcome:
        settings, data = self._settings, batches[TABLE].data
        observed = (data["context"].flatten(1), data.get("state"))
        self._generator.normalizer.update(*observed, context)
        inputs = self._generator.normalizer(*observed)
        value = data["value"]
        value_scale: Tensor | float = settings.value_scale
        if self._values:
            self._values.update(value, torch.zeros_like(value), torch.zeros_like(value, dtype=torch.bool), context)
            value_scale = value_scale / self._values.scale

        # The critic minimises its squared error, or the Gaussian negative log-likelihood of the planner's value.
        mean, sigma = self._critic(*inputs, data["params"])
        error = value_scale * value - mean
        losses = (error / sigma).square() / 2 + sigma.log() if settings.gaussian_critic else error.square() / 2
        critic_loss = losses.mean()
        context.optimize(critic_loss, *self._optimizers["critic"].values())

        # The generator maximises the frozen critic's mean, plus the entropy bonus.
        distribution = settings.distribution(self._generator(*inputs))
        entropy = distribution.entropy().mean(0)
        log_alpha = math.log(settings.first_alpha) + settings.alpha_rate * self._alphas[0]
        alpha = log_alpha.detach().clamp(*LOG_ALPHA_RANGE).exp()
        self._critic.requires_grad_(False)
        predicted = self._critic(*inputs, distribution.sample().flatten(1))[0].mean()
        self._critic.requires_grad_(True)
        context.optimize(-predicted - (alpha * entropy).sum(), *self._optimizers["generator"].values())
        self._generator.trained.fill_(True)

        # The penalty on leaving the range keeps an unreachable target entropy from driving log-alpha to infinity.
        out_of_range = log_alpha - log_alpha.clamp(*LOG_ALPHA_RANGE)
        alpha_loss = (log_alpha * (entropy.detach() - self._target_entropy) + out_of_range.square()).sum()
        context.optimize(alpha_loss, *self._optimizers["alpha"].values())

        predicted = predicted / value_scale
        return Outcome(
            {"critic_loss": critic_loss, "predicted": predicted, "entropy": entropy.mean(), "alpha": alpha.mean()}
        )
