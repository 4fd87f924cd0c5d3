"""MuZero (Schrittwieser et al., 2020), with reanalyse (Schrittwieser et al., 2021)."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, ClassVar, cast

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from protocol.errors import InputError
from protocol.interfaces.algorithm import Algorithm, Reanalysis
from protocol.interfaces.clock import Clock
from protocol.interfaces.graphs import Graph, Port, seen_ports
from protocol.interfaces.inputs import Input, network_input
from protocol.interfaces.job import Columns, Context, Loss, Outcome, Read, Update, Write
from protocol.interfaces.policy import Decision, Explore, Policy, Prediction
from protocol.interfaces.task import Cut, Situation, Task
from protocol.settings import Schedule, Settings
from protocol.tables import Batch, Chunks, Field, TableSpec, Window
from protocol.transport.packing import Array
from repertory.algorithms.symmetry import RandomSymmetry
from repertory.estimators.muzero_targets import unroll_targets
from repertory.estimators.targets import actor_targets, importance_weights, n_step
from repertory.networks.bodies import check_body
from repertory.networks.encoders import LARGE_SIDE
from repertory.networks.inference import Inference
from repertory.networks.normalizers import NormalizeObservations, NormalizeRewards, RewardNormalizer
from repertory.networks.optimizers import MuonDecay, MuonScale, optimizers_for
from repertory.networks.policy_value import planes_loss
from repertory.networks.support import Support
from repertory.networks.world_model import WorldModel, as_one_batch
from repertory.search.graph import JUDGEMENT, bare_policy
from repertory.search.learned import LearnedModel
from repertory.search.loop import SearchSettings, value_bound
from repertory.search.policy import SearchPolicy

TABLE = "steps"
DEFAULT_VALUE_LIMIT = 300.0
# Stored positions are searched at least this many at a time, because a large batch costs less for each position.
REANALYSE_BATCH = 256
Weight = Annotated[float, Meta(ge=0, le=1000)]


class MuZeroSettings(SearchSettings, frozen=True):
    gamma: Annotated[float, Meta(ge=0, le=1, description="Discount factor.")] = 0.997
    unroll_steps: Annotated[
        int, Meta(ge=1, le=64, description="Steps that the model is unrolled for in training (the paper's K).")
    ] = 3
    td_steps: Annotated[
        int,
        Meta(
            ge=1,
            le=1000,
            description="Number of rewards summed before a value target bootstraps from the search's value.",
        ),
    ] = 10
    body: Annotated[
        str,
        Meta(
            description="The representation network: `mlp`, `conv`, `resnet`, or `module:Name` of your own. `auto`: "
            "`conv` for an image or a board with sides above 3, and otherwise `mlp`."
        ),
    ] = "auto"
    blocks: Annotated[
        int,
        Meta(ge=1, le=100, description="Residual blocks in the representation network, and in the dynamics network."),
    ] = 1
    width: Annotated[int, Meta(ge=1, le=16_384, description="Units or channels of the hidden state.")] = 64
    atoms: Annotated[
        int, Meta(ge=2, le=1024, description="Number of atoms in the distributions of values and rewards.")
    ] = 41
    value_limit: Annotated[
        float,
        Meta(
            ge=0,
            le=1e9,
            description="Largest magnitude of a value or reward that the atoms cover. 0: a board game's largest "
            "return, and otherwise 300.",
        ),
    ] = 0.0
    value_rescaling: Annotated[
        bool,
        Meta(description="Average values after the paper's square-root transform, which underrates large ones."),
    ] = False
    value_weight: Annotated[Weight, Meta(description="Weight of the value loss. The policy loss has weight 1.")] = 0.5
    reward_weight: Annotated[
        Weight, Meta(description="Weight of the reward loss, and of the loss for predicting who moves next.")
    ] = 1.0
    entropy_bonus: Annotated[
        Weight, Meta(description="Weight of the bonus for the policy's entropy at each unrolled step.")
    ] = 0.0
    consistency_weight: Annotated[
        Weight,
        Meta(
            description="Weight of the loss that pulls each unrolled hidden state towards that of the real "
            "observation. 0: off."
        ),
    ] = 0.0
    reconstruction_weight: Annotated[
        Weight,
        Meta(
            description="Weight of the loss for decoding the real observation from each hidden state. Only for an "
            "observation of boolean planes, as in MinAtar or a game with compiled rules. 0: off."
        ),
    ] = 0.0
    prioritized: Annotated[bool, Meta(description="Prioritized replay: sample items by their value error.")] = True
    priority_exponent: Annotated[
        float, Meta(ge=0, le=2, description="Exponent on priorities (alpha of prioritized replay).")
    ] = 0.5
    importance_exponent: Annotated[
        Schedule, Meta(description="Exponent on importance weights (beta of prioritized replay).")
    ] = Schedule(start=0.5, end=1, over=0.5)
    reanalyse: Annotated[
        float,
        Meta(
            ge=0, le=0.99, description="Fraction of the actors' searches that refresh the targets of stored positions."
        ),
    ] = 0.0
    normalize_observations: NormalizeObservations = True
    normalize_rewards: NormalizeRewards = True  # a board game's returns are scaled by their largest instead
    muon: MuonScale = 1.0
    muon_decay: MuonDecay = 0.05
    chunk_length: Annotated[
        int,
        Meta(
            ge=1,
            le=65_536,
            description="Steps that an actor plays between sends to replay. A board game is sent whole.",
        ),
    ] = 50


class MuZero(Algorithm[MuZeroSettings]):
    """Actors search in a learned model, and the learner trains that model by unrolling it along stored actions."""

    settings_type = MuZeroSettings
    takes_indices = True
    mixed_precision = True
    in_reward_units = ("value_limit",)
    scored_by = ("evaluation_simulations", "evaluation_rule")
    defaults: ClassVar[Mapping[str, Any]] = {
        "algorithm.simulations": 8,
        "algorithm.evaluation_simulations": 16,
        "algorithm.value_scale": 0.1,
        "actors.environments": 64,
        "replay.capacity": 50_000,
        "replay.samples_per_insert": 4,
        "learner.learning_rate": {"start": 3e-3, "end": 1e-4},
        "learner.publish_every": 25,
        "evaluation.share": 0.05,
        "stop.steps": 500_000,
    }

    def __init__(self, settings: MuZeroSettings, run: Settings, task: Task) -> None:
        super().__init__(settings, run, task)
        self._normalizes_rewards = settings.normalize_rewards and not task.game
        if task.game and task.game.has_chance:
            raise InputError(
                f"{task.game.name} has chance, and this MuZero's model is deterministic. Use AlphaZero for it"
            )

    @property
    def _reconstructs(self) -> bool:
        frame = self.task.frame
        return bool(self.settings.reconstruction_weight) and frame.dtype == "bool" and len(frame.shape) == 3

    @property
    def cut(self) -> Cut:
        settings = self.settings
        if self.task.game:
            return self.whole_games()
        return Cut(settings.chunk_length, self.task.history - 1, settings.unroll_steps + settings.td_steps)

    def networks(self) -> nn.ModuleDict:
        settings, task = self.settings, self.task
        side = min(task.frame.shape[:2]) if len(task.frame.shape) == 3 else 0
        body = settings.body
        check_body(body, ("auto", "mlp", "conv", "resnet"))
        if task.parts and body in ("auto", "mlp", "conv"):
            body = "mlp"  # behind an encoder for each part
        elif task.parts and body == "resnet":
            raise InputError(f"algorithm.body 'resnet' takes one image, and {task.name} shows several parts")
        elif body == "auto":
            body = "conv" if side > 3 else "mlp"
        if body in ("conv", "resnet") and not side:
            raise InputError(f"algorithm.body {body!r} needs an image or a board, and {task.name} shows a vector")
        if body == "resnet" and side >= LARGE_SIDE:
            raise InputError(f"algorithm.body 'resnet' keeps every pixel, and {task.name} has too many. Use 'conv'")
        default_limit = 1.0 if task.game else DEFAULT_VALUE_LIMIT  # `record` scales a board game's returns to [-1, 1]
        support = Support(settings.value_limit or default_limit, settings.atoms, settings.value_rescaling)
        rewards = RewardNormalizer(settings.gamma, self._normalizes_rewards)
        normalize = settings.normalize_observations
        model = WorldModel(task, body, settings.width, settings.blocks, support, normalize, rewards, self._reconstructs)
        return nn.ModuleDict({"model": model})

    def tables(self) -> dict[str, TableSpec]:
        fields = self.task.row_fields() | {"policy": Field("float16", (self.task.actions,)), "value": Field("float32")}
        order = "priority" if self.settings.prioritized else "uniform"
        return {TABLE: self.table(fields, order=order, priority_exponent=self.settings.priority_exponent)}

    def policy(self, networks: nn.ModuleDict, explore: Explore | None) -> Policy:
        network = cast(WorldModel, networks["model"])
        quantize = explore is not None and self.settings.quantize
        initial, recurrent = (Inference(network, name, quantize=quantize).tensors for name in ("initial", "recurrent"))
        device = network.support.points.device
        model = LearnedModel(initial, recurrent, self.settings.gamma, value_bound(self.task.game), device)
        search = SearchPolicy(model, self.task, self.settings, explore)
        return RawValues(search, network.rewards) if self._normalizes_rewards else search

    def graphs(self, networks: nn.ModuleDict) -> dict[str, Graph]:
        model = cast(WorldModel, networks["model"])
        observation_input = {name: port for name, port in seen_ports(self.task).items() if name in self.task.frames}
        state_input = {"state": Port("float32", model.representation.shape, "A hidden state.")}
        dynamics_inputs = state_input | {"move": Port("int64", (), "The action taken in that state, numbered from 0.")}
        dynamics_outputs = {
            "next_state": "The hidden state after the move.",
            "reward": "The reward of the player who made the move.",
            "sign": "-1 if the other player surely moves next, and 1 if the same player surely does.",
        }

        def initial(*frames: Tensor) -> tuple[Tensor, Tensor]:
            _, logits, value = model.initial(*frames)
            return logits, value * model.rewards.scale

        def representation(**frames: Tensor) -> list[Tensor]:
            return [model.representation(network_input(self.task, frames))]

        def dynamics(state: Tensor, move: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            next_state, _, _, reward, sign = model.recurrent(state, move)
            return next_state, reward * model.rewards.scale * self.task.value_unit, sign

        def prediction(state: Tensor) -> tuple[Tensor, Tensor]:
            logits, value = model.predict(state)
            return logits, model.support.decode(value) * model.rewards.scale * self.task.value_unit

        return {
            "": bare_policy(self.task, initial),
            "representation": Graph(representation, observation_input, {"state": "The observation's hidden state."}),
            "dynamics": Graph(dynamics, dynamics_inputs, dynamics_outputs),
            "prediction": Graph(prediction, state_input, JUDGEMENT),
        }

    def record(self, chunks: Chunks) -> dict[str, Chunks]:
        """Give each row its initial priority: the gap between the search's value and the n-step return."""
        rows = chunks.rows
        if self.task.game:
            rows["reward"] /= self.task.game.max_return
        n_step_terms = partial(n_step, gamma=self.settings.gamma)
        targets = actor_targets(chunks, self.settings.td_steps, n_step_terms, rows["value"])
        chunks.priority = np.abs(targets - rows["value"]) / rows.pop("reward_scale", 1)
        return {TABLE: chunks}

    def reanalysis(self, networks: nn.ModuleDict, explore: Explore) -> Reanalysis | None:
        """Have actors search stored positions with their latest weights, and overwrite `policy` and `value`."""
        if not self.settings.reanalyse:
            return None
        policy = self.policy(networks, explore)

        def search_again(data: Mapping[str, Array], progress: float) -> dict[str, Array]:
            columns = policy.act(self.task.stored_situation(data), progress).columns
            return {name: columns[name] for name in ("policy", "value")}

        count = max(REANALYSE_BATCH, self.run.actors.environments)
        windows = self.task.observation_windows()
        read = Read(TABLE, count, ["legal"] if self.task.masked else [], windows, passive=True)
        return Reanalysis(read, self.settings.reanalyse, search_again)

    def jobs(self, networks: nn.ModuleDict) -> dict[str, "MuZeroJob"]:
        settings = self.settings
        steps = settings.unroll_steps

        def window(count: int) -> Window:
            return Window(tuple(range(count)), mask=False)

        windows = dict.fromkeys(("reward", "discount", "last", "value"), window(steps + settings.td_steps + 1))
        windows |= {"action": window(steps), "policy": window(steps + 1)}
        observed = steps + 1 if settings.consistency_weight or self._reconstructs else 1
        windows |= self.task.observation_windows(range(observed))
        read = Read(TABLE, self.run.learner.batch_size, [], windows)
        return {"model": MuZeroJob(cast(WorldModel, networks["model"]), self.task, settings, read)}


class RawValues:
    """Wraps a search over normalised rewards, so that replay's values stay valid as the rewards' scale changes."""

    def __init__(self, search: SearchPolicy, rewards: RewardNormalizer) -> None:
        self._search = search
        self._rewards = rewards

    def act(self, situation: Situation, progress: float) -> Decision:
        decision = self._search.act(situation, progress)
        scale = np.full(len(decision.action), float(self._rewards.scale), np.float32)
        columns = {"value": scale * decision.columns["value"], "reward_scale": scale}
        return Decision(decision.action, decision.columns | columns)

    def predict(self, situation: Situation) -> Prediction:
        prediction = self._search.predict(situation)
        assert prediction.value is not None
        return Prediction(prediction.probabilities, float(self._rewards.scale) * prediction.value)


class MuZeroJob:
    """The learner's job: unrolls the model along the stored actions, and trains each step towards its targets."""

    def __init__(self, model: WorldModel, task: Task, settings: MuZeroSettings, read: Read) -> None:
        self._model = model
        self._settings = settings
        self._task = task
        self._actions = task.actions
        optimizers = optimizers_for(model, model.hidden_weights(), settings.muon, settings.muon_decay)
        self._update = Update(self.loss, optimizers)
        self._augment = RandomSymmetry(task.game.symmetries if task.game else None, model.support.points.device)
        self.reads = {TABLE: read}
        self.state: dict[str, nn.Module | Optimizer] = {**optimizers}

    def step(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Outcome:
        settings, batch = self._settings, batches[TABLE]
        if settings.normalize_observations:
            self._model.representation.normalizer.update(network_input(self._task, batch.data)[:, 0], context)
        self._model.rewards.update(batch.data["reward"], batch.data["discount"], batch.data["last"], context)
        columns = dict(batch.data)
        if settings.prioritized:
            columns["weight"] = importance_weights(batch, settings.importance_exponent.at(context.progress))
        loss = context.apply(self._update, columns)
        writes = [Write(TABLE, batch.ids, loss.columns["value_error"].abs())] if settings.prioritized else []
        return Outcome(loss.metrics, writes)

    def loss(self, data: Columns, clock: Clock) -> Loss:
        settings = self._settings
        terms, value_errors = self.terms(self._augment(data))
        weights = {
            "policy_loss": 1.0,
            "value_loss": settings.value_weight,
            "reward_loss": settings.reward_weight,
            "mover_loss": settings.reward_weight,
            "consistency_loss": settings.consistency_weight,
            "reconstruction_loss": settings.reconstruction_weight,
            "entropy": -settings.entropy_bonus,
        }
        losses = torch.stack([weights[name] * term for name, term in terms.items() if weights[name]]).sum(0)
        if "weight" in data:
            losses = losses * data["weight"]
        return Loss(losses.mean(), {name: term.mean() for name, term in terms.items()}, {"value_error": value_errors})

    def terms(self, data: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        """Return each item's unweighted loss terms, and the value error at its first step. All are [batch]."""
        model = self._model
        steps = self._settings.unroll_steps
        frames = network_input(self._task, data)
        reward = model.rewards(data["reward"])
        search_value = data["value"] / model.rewards.scale
        targets = unroll_targets(reward, data["discount"], data["last"], search_value, steps, self._settings.gamma)
        # Past the episode's end the actions are random, so the model learns that no action leaves an absorbing state.
        played = targets.policy_mask[:, :-1]
        actions = data["action"].where(played, torch.randint_like(data["action"], self._actions))
        unrolled = self._unroll(frames[:, 0], actions)
        states = as_one_batch(unrolled)
        policy_logits, value_logits = (logits.unflatten(0, (-1, steps + 1)) for logits in model.predict(states))
        transitions = model.transition(as_one_batch(unrolled[1:]))
        reward_logits, mover_logits = (logits.unflatten(0, (-1, steps)) for logits in transitions)
        log_policy = policy_logits.log_softmax(-1)

        def over_steps(losses: Tensor, mask: Tensor) -> Tensor:
            """Sum [batch, K] or [batch, K + 1] over steps. Each unrolled step has weight 1/K, and the root has 1."""
            masked = losses * mask
            return masked[:, -steps:].mean(1) + masked[:, :-steps].sum(1)

        terms = {
            "value_loss": over_steps(model.support.loss(value_logits, targets.value), targets.value_mask),
            "reward_loss": over_steps(model.support.loss(reward_logits, targets.reward), targets.value_mask[:, :-1]),
            "policy_loss": over_steps(-(data["policy"].float() * log_policy).sum(-1), targets.policy_mask),
            "entropy": over_steps(-(log_policy.exp() * log_policy).sum(-1), targets.policy_mask),
        }
        if model.two_players:
            mover_losses = functional.binary_cross_entropy_with_logits(
                mover_logits, targets.mover_changes.float(), reduction="none"
            )
            terms["mover_loss"] = over_steps(mover_losses, targets.mover_mask)
        if self._settings.consistency_weight:
            distances = self._cosine_distance(states.unflatten(0, (-1, steps + 1)), frames)
            terms["consistency_loss"] = over_steps(distances, played)
        if model.decoder:
            decoded = model.reconstruct(states).unflatten(0, (-1, steps + 1))
            newest_frames = data["observation"][:, :, -1]
            terms["reconstruction_loss"] = over_steps(planes_loss(decoded, newest_frames), targets.policy_mask)
        return terms, targets.value[:, 0] - model.support.decode(value_logits[:, 0].detach())

    def _unroll(self, frames: Input, actions: Tensor) -> list[Tensor]:
        """Return K + 1 hidden states, [batch, *hidden]: of `frames` and after each of `actions`, [batch, K]."""
        states = [self._model.representation(frames)]
        for action in actions.unbind(1):
            # Halving the gradient at each step keeps its total into the dynamics the same for any K.
            state = states[-1].lerp(states[-1].detach(), 0.5)
            states.append(self._model.dynamics(state, action))
        return states

    def _cosine_distance(self, states: Tensor, frames: Input) -> Tensor:
        """Compare each unrolled state with the real observation's hidden state (Ye et al., 2021): [batch, K]."""
        with torch.no_grad():
            observed: Tensor = self._model.representation(frames[:, 1:].flatten(0, 1)).view_as(states[:, 1:])
        squared_length = math.prod(states.shape[2:])  # of any layer-normalised state
        return 1 - (states[:, 1:].float() * observed).flatten(2).sum(2) / squared_length
