"""MAGIC (Lee, Cai and Hsu, 2021): a generator learns the params with which a planner finds the highest value."""

import math
from collections.abc import Mapping
from typing import Annotated, Literal, cast

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.optim import Optimizer

from protocol.algorithm import Algorithm, Context, Decision, Explore, Outcome, Read
from protocol.errors import InputError
from protocol.graphs import Graph, seen_ports
from protocol.settings import Section, Settings
from protocol.tables import Batch, Chunks, Field, TableSpec
from protocol.task import Cut, Situation, Task
from repertory.networks.bodies import Size
from repertory.networks.generator_critic import Critic, Generator, Sizes
from repertory.networks.optimizers import optimizers_for
from repertory.networks.samplers import BetaBox, PowerSpherical

TABLE = "experience"
SAMPLERS: dict[str, type[BetaBox | PowerSpherical]] = {"box": BetaBox, "sphere": PowerSpherical}
LOG_ALPHA_RANGE = (-15.0, 5.0)
Widths = Annotated[tuple[Size, ...], Meta(min_length=1)]


class MagicSettings(Section, frozen=True):
    params: Annotated[
        Literal["box", "sphere"], Meta(description="Each row of the action is a point in its bounds, or a unit vector.")
    ] = "box"
    interchangeable: Annotated[bool, Meta(description="The rows' order means nothing to the planner.")] = False
    hidden: Annotated[Widths, Meta(description="Widths of each network's dense layers.")] = (128, 128, 128)
    particle_hidden: Annotated[Widths, Meta(description="Those of the particles' encoders.")] = (32,)
    value_scale: Annotated[float, Meta(gt=0, le=1e9, description="Multiplies values, to bring them near 1.")] = 1.0
    first_concentration: Annotated[float, Meta(gt=0, le=1e4, description="Of the untrained generator.")] = 100.0
    target_entropy: Annotated[
        Annotated[float, Meta(ge=-1e4, le=1e4)] | Literal["auto"],
        Meta(description="Of each row. `auto` is -1 for each degree of freedom."),
    ] = "auto"
    first_alpha: Annotated[float, Meta(gt=0, le=100, description="Each entropy's first weight.")] = 0.01
    alpha_rate: Annotated[float, Meta(ge=0, le=1e4, description="Their logarithms learn at this times the rate.")] = 5.0
    muon: Annotated[
        float, Meta(ge=0, le=1000, description="Train the critic's hidden layers by Muon, at this times the rate.")
    ] = 0.0
    chunk_length: Annotated[int, Meta(ge=1, le=65_536, description="Planner calls between an actor's sends.")] = 8

    def sampler(self, outputs: Tensor) -> BetaBox | PowerSpherical:
        return SAMPLERS[self.params](outputs, self.first_concentration)


class Magic(Algorithm[MagicSettings]):
    settings_type = MagicSettings
    continuous = stateless = True
    info_keys = ("value",)

    def __init__(self, settings: MagicSettings, run: Settings, task: Task) -> None:
        super().__init__(settings, run, task)
        if not task.continuous:
            raise InputError(f"environment {task.name!r} has Discrete actions, and a planner's params are a Box")
        if task.history != 1 or len(task.frame.shape) != 1:
            raise InputError("a planner's observation is one vector: no image, and an env.history of 1")
        self.layout = task.layout or {"context": task.frame.shape}
        if self.layout.keys() - {"state"} != {"context"} or len(self.layout.get("state", (0, 0))) != 2:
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
        settings, group = self.settings, self.task.action_shape[-1]
        context, particle = math.prod(self.layout["context"]), self.layout.get("state", (0,))[-1]
        sizes = Sizes(context, particle, self.task.actions // group, group, settings.hidden, settings.particle_hidden)
        return nn.ModuleDict({"generator": Generator(sizes), "critic": Critic(sizes, settings.interchangeable)})

    def tables(self) -> dict[str, TableSpec]:
        fields = {name: Field("float32", shape) for name, shape in self.layout.items()}
        fields |= {"params": Field("float32", (self.task.actions,)), "value": Field("float32")}
        return {TABLE: self.table(fields)}

    def policy(self, networks: nn.ModuleDict, explore: Explore | None) -> "MagicPolicy":
        return MagicPolicy(cast(Generator, networks["generator"]), self, explore is not None)

    def record(self, chunks: Chunks) -> dict[str, Chunks]:
        """Each call stands alone, so all are one chunk. An environment that reports no value has its reward taken."""
        rows = {name: column[chunks.item] for name, column in chunks.rows.items()}
        value = np.where(np.isnan(rows["info/value"]), rows["reward"], rows["info/value"])
        experience = self.task.split(rows["observation"], self.layout) | {"params": rows["action"], "value": value}
        return {TABLE: Chunks(experience, per_chunk={"weights_version": chunks.per_chunk["weights_version"][:1]})}

    def jobs(self, networks: nn.ModuleDict) -> dict[str, "GeneratorCritic"]:
        read = Read(TABLE, self.run.learner.batch_size, [*self.layout, "params", "value"])
        return {"magic": GeneratorCritic(networks, self.settings, self.task, read)}

    def propose(self, generator: Generator, observation: Tensor) -> BetaBox | PowerSpherical:
        parts = observation[:, -1].split_with_sizes([math.prod(shape) for shape in self.layout.values()], 1)
        seen = dict(zip(self.layout, parts, strict=True))
        state = seen["state"].reshape(-1, *self.layout["state"]) if "state" in seen else None
        return self.settings.sampler(generator(seen["context"], state))

    def graphs(self, networks: nn.ModuleDict) -> dict[str, Graph]:
        def act(observation: Tensor) -> list[Tensor]:
            return [self.propose(cast(Generator, networks["generator"]), observation).mode]

        return {"": Graph(act, seen_ports(self.task), {"action": ""})}


class MagicPolicy:
    """Explores uniformly until the first update, and then by sampling. To be evaluated, it gives the mode."""

    def __init__(self, generator: Generator, algorithm: Magic, exploring: bool) -> None:
        self._generator, self._algorithm, self._exploring = generator, algorithm, exploring

    def act(self, situation: Situation, progress: float) -> Decision:
        generator = self._generator
        sampler = self._algorithm.propose(
            generator, torch.from_numpy(situation.observation).to(generator.trained.device)
        )
        params = sampler.mode
        if self._exploring:
            params = sampler.sample() if generator.trained else sampler.uniform(params)
        return Decision(params.flatten(1).cpu().numpy())


class GeneratorCritic:
    def __init__(self, networks: nn.ModuleDict, settings: MagicSettings, task: Task, read: Read) -> None:
        self._generator, self._critic = cast(Generator, networks["generator"]), cast(Critic, networks["critic"])
        self._settings, group = settings, task.action_shape[-1]
        target = settings.target_entropy
        self._target = -SAMPLERS[settings.params].freedom(group) if target == "auto" else target
        self._alphas = nn.ParameterList([torch.zeros(task.actions // group, device=self._generator.trained.device)])
        layers = (*self._critic.each, *self._critic.together)
        hidden = [layer.weight for layer in layers if isinstance(layer, nn.Linear)]
        self._optimizers = {
            "critic": optimizers_for(self._critic, hidden, settings.muon),
            "generator": optimizers_for(self._generator, [], 0),
            "alpha": optimizers_for(self._alphas, [], 0),
        }
        self.reads = {TABLE: read}
        self.state: dict[str, nn.Module | Optimizer] = {"alphas": self._alphas}
        self.state |= {f"{part}-{name}": one for part, own in self._optimizers.items() for name, one in own.items()}

    def step(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Outcome:
        settings, data = self._settings, batches[TABLE].data
        seen = (data["context"].flatten(1), data.get("state"))

        mean, sigma = self._critic(*seen, data["params"])
        critic_loss = (((settings.value_scale * data["value"] - mean) / sigma).square() / 2 + sigma.log()).mean()
        context.optimize(critic_loss, *self._optimizers["critic"].values())

        sampler = settings.sampler(self._generator(*seen))
        entropy = sampler.entropy().mean(0)
        log_alpha = math.log(settings.first_alpha) + settings.alpha_rate * self._alphas[0]
        alpha = log_alpha.detach().clamp(*LOG_ALPHA_RANGE).exp()
        self._critic.requires_grad_(False)
        predicted = self._critic(*seen, sampler.sample().flatten(1))[0].mean()
        self._critic.requires_grad_(True)
        context.optimize(-predicted - (alpha * entropy).sum(), *self._optimizers["generator"].values())
        self._generator.trained.fill_(True)

        # Past its range an alpha is drawn back, so that a target out of reach cannot wind it up for good.
        beyond = log_alpha - log_alpha.clamp(*LOG_ALPHA_RANGE)
        alpha_loss = (log_alpha * (entropy.detach() - self._target) + beyond.square()).sum()
        context.optimize(alpha_loss, *self._optimizers["alpha"].values())
        predicted = predicted / settings.value_scale
        return Outcome(
            {"critic_loss": critic_loss, "predicted": predicted, "entropy": entropy.mean(), "alpha": alpha.mean()}
        )
