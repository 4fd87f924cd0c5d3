"""MuZero (Schrittwieser et al., 2020), with reanalyse (Schrittwieser et al., 2021)."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Literal, cast

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from protocol.algorithm import Algorithm, Context, Explore, Outcome, Read, Reanalysis, Write
from protocol.errors import InputError
from protocol.graphs import Graph, Port, seen_ports
from protocol.settings import Schedule, Settings
from protocol.tables import Batch, Chunks, Field, TableSpec, Window
from protocol.task import Cut, Situation, Task
from protocol.transport.packing import Array
from repertory.algorithms.symmetry import Reflect
from repertory.estimators.muzero_targets import unroll_targets
from repertory.estimators.targets import importance_weights, n_step, played_targets
from repertory.networks.bodies import LARGE_SIDE
from repertory.networks.inference import Inference
from repertory.networks.optimizers import optimizers_for
from repertory.networks.support import Support
from repertory.networks.world_model import WorldModel
from repertory.search.graph import JUDGEMENT, bare_policy
from repertory.search.learned import LearnedModel
from repertory.search.loop import SearchSettings, value_bound
from repertory.search.policy import SearchPolicy

TABLE = "steps"
USUAL_VALUE_LIMIT = 300.0
# Stored positions are searched at least this many at a time, which costs less for each.
REANALYSE_BATCH = 256
Weight = Annotated[float, Meta(ge=0, le=1000)]
SIGN = "-1 if the mover surely changes, and 1 if it surely stays."


class MuZeroSettings(SearchSettings, frozen=True):
    gamma: Annotated[float, Meta(ge=0, le=1, description="The discount.")] = 0.997
    unroll_steps: Annotated[int, Meta(ge=1, le=64, description="K: moves that the model is unrolled for.")] = 5
    td_steps: Annotated[
        int, Meta(ge=1, le=1000, description="Rewards summed before a value target goes on from the search's value.")
    ] = 10
    body: Annotated[
        Literal["auto", "mlp", "conv", "resnet"],
        Meta(description="`conv` convolves an image, and `resnet` its hidden state too. `auto`: `conv` or `mlp`."),
    ] = "auto"
    blocks: Annotated[int, Meta(ge=1, le=100, description="Residual blocks of representation and of dynamics.")] = 1
    width: Annotated[int, Meta(ge=1, le=16_384, description="Units or channels of the hidden state.")] = 64
    atoms: Annotated[int, Meta(ge=2, le=1024, description="Points of the value's and the reward's distribution.")] = 41
    value_limit: Annotated[
        float, Meta(ge=0, le=1e9, description="They span this on each side of 0. 0: a board game's range, else 300.")
    ] = 0.0
    value_weight: Annotated[Weight, Meta(description="Of the value loss, beside the policy's.")] = 0.5
    reward_weight: Annotated[Weight, Meta(description="Of the reward loss, and of that for who moves next.")] = 1.0
    entropy_bonus: Annotated[Weight, Meta(description="For the entropy of each unrolled step's policy.")] = 0.0
    consistency_weight: Annotated[
        Weight, Meta(description="Draws each unrolled state towards that of the real observation. 0 is off.")
    ] = 0.0
    prioritized: Annotated[bool, Meta(description="Draw items by their value error.")] = True
    priority_exponent: Annotated[float, Meta(ge=0, le=2, description="Alpha of prioritized replay.")] = 0.5
    importance_exponent: Annotated[Schedule, Meta(description="Beta of prioritized replay.")] = Schedule(
        start=0.5, end=0.5
    )
    reanalyse: Annotated[
        float, Meta(ge=0, le=0.99, description="The share of the actors' searches that goes to stored positions.")
    ] = 0.0
    muon: Annotated[
        float, Meta(ge=0, le=1000, description="Train hidden layers by Muon, at this times the rate. 0: by Adam.")
    ] = 1.0
    muon_decay: Annotated[float, Meta(ge=0, le=1000, description="Weight decay of those layers.")] = 0.05
    chunk_length: Annotated[
        int, Meta(ge=1, le=65_536, description="Steps that an actor plays between sends. A board game is sent whole.")
    ] = 100


class MuZero(Algorithm[MuZeroSettings]):
    settings_type = MuZeroSettings
    scored_by = ("evaluation_simulations", "evaluation_rule")

    def __init__(self, settings: MuZeroSettings, run: Settings, task: Task) -> None:
        super().__init__(settings, run, task)
        if task.game and task.game.has_chance:
            raise InputError(
                f"{task.game.name} has chance, and this MuZero's model is deterministic. Use AlphaZero for it"
            )

    @property
    def cut(self) -> Cut:
        settings, game = self.settings, self.task.game
        if game:
            return self.whole_games()
        return Cut(settings.chunk_length, self.task.history - 1, settings.unroll_steps + settings.td_steps)

    def networks(self) -> nn.ModuleDict:
        settings, task = self.settings, self.task
        side = min(task.frame.shape[:2]) if len(task.frame.shape) == 3 else 0
        body = ("conv" if side > 3 else "mlp") if settings.body == "auto" else settings.body
        if body != "mlp" and not side:
            raise InputError(f"algorithm.body {body!r} needs an image or a board, and {task.name} shows a vector")
        if body == "resnet" and side >= LARGE_SIDE:
            raise InputError(f"algorithm.body 'resnet' keeps every pixel, and {task.name} has too many. Use 'conv'")
        support = Support(settings.value_limit or (1.0 if task.game else USUAL_VALUE_LIMIT), settings.atoms)
        return nn.ModuleDict({"model": WorldModel(task, body, settings.width, settings.blocks, support)})

    def tables(self) -> dict[str, TableSpec]:
        fields = self.task.row_fields() | {"policy": Field("float16", (self.task.actions,)), "value": Field("float32")}
        order = "priority" if self.settings.prioritized else "uniform"
        return {TABLE: self.table(fields, order=order, priority_exponent=self.settings.priority_exponent)}

    def policy(self, networks: nn.ModuleDict, explore: Explore | None) -> SearchPolicy:
        network = cast(WorldModel, networks["model"])
        initial, recurrent = (Inference(network, method).tensors for method in ("initial", "recurrent"))
        device = network.support.points.device
        model = LearnedModel(initial, recurrent, self.settings.gamma, value_bound(self.task.game), device)
        return SearchPolicy(model, self.task.actions, self.settings, explore)

    def graphs(self, networks: nn.ModuleDict) -> dict[str, Graph]:
        model = cast(WorldModel, networks["model"])
        seen = {"observation": seen_ports(self.task)["observation"]}
        hidden = {"state": Port("float32", model.representation.shape, "A hidden state.")}
        acted = hidden | {"move": Port("int64", (), "The action taken in it, numbered from 0.")}
        moved = {"next_state": "The hidden state that follows.", "reward": "For the mover.", "sign": SIGN}

        def dynamics(state: Tensor, move: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            following, _, _, reward, sign = model.recurrent(state, move)
            return following, reward, sign

        def prediction(state: Tensor) -> tuple[Tensor, Tensor]:
            logits, value = model.predict(state)
            return logits, model.support.decode(value)

        return {
            "": bare_policy(self.task, lambda observation: model.initial(observation)[1:]),
            "representation": Graph(
                lambda observation: [model.representation(observation)], seen, {"state": "Hidden."}
            ),
            "dynamics": Graph(dynamics, acted, moved),
            "prediction": Graph(prediction, hidden, JUDGEMENT),
        }

    def record(self, chunks: Chunks) -> dict[str, Chunks]:
        rows = chunks.rows
        if self.task.game:
            rows["reward"] /= self.task.game.max_return
        n_step_terms = partial(n_step, gamma=self.settings.gamma)
        chunks.priority = np.abs(
            played_targets(chunks, self.settings.td_steps, n_step_terms, rows["value"]) - rows["value"]
        )
        return {TABLE: chunks}

    def reanalysis(self, networks: nn.ModuleDict, explore: Explore) -> Reanalysis | None:
        if not self.settings.reanalyse:
            return None
        policy = self.policy(networks, explore)

        def search_again(data: Mapping[str, Array], progress: float) -> dict[str, Array]:
            first = np.ones(len(data["observation"]), np.bool_)
            return policy.act(Situation(data["observation"], data.get("legal"), first), progress).columns

        count = max(REANALYSE_BATCH, self.run.actors.environments)
        windows = {"observation": Window(history=self.task.history)}
        read = Read(TABLE, count, ["legal"] if self.task.masked else [], windows, passive=True)
        return Reanalysis(read, self.settings.reanalyse, search_again)

    def jobs(self, networks: nn.ModuleDict) -> dict[str, "MuZeroJob"]:
        settings, steps = self.settings, self.settings.unroll_steps

        def rows(count: int, history: int | None = None) -> Window:
            return Window(tuple(range(count)), history, mask=False)

        windows = dict.fromkeys(("reward", "discount", "last", "value"), rows(steps + settings.td_steps + 1))
        windows |= {"action": rows(steps), "policy": rows(steps + 1)}
        windows["observation"] = rows(steps + 1 if settings.consistency_weight else 1, self.task.history)
        read = Read(TABLE, self.run.learner.batch_size, [], windows)
        return {"model": MuZeroJob(cast(WorldModel, networks["model"]), self.task, settings, read)}


class MuZeroJob:
    """Unrolls the model along the stored actions, and teaches each step its targets."""

    def __init__(self, model: WorldModel, task: Task, settings: MuZeroSettings, read: Read) -> None:
        self._model, self._settings, self._actions = model, settings, task.actions
        self._optimizers = optimizers_for(model, model.hidden_weights(), settings.muon, settings.muon_decay)
        self._reflect = Reflect(task.game.symmetries if task.game else None, model.support.points.device)
        self.reads = {TABLE: read}
        self.state: dict[str, nn.Module | Optimizer] = {**self._optimizers}

    def step(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Outcome:
        settings, batch = self._settings, batches[TABLE]
        terms, errors = self.terms(self._reflect(batch.data))
        weights = {
            "policy_loss": 1.0,
            "value_loss": settings.value_weight,
            "reward_loss": settings.reward_weight,
            "mover_loss": settings.reward_weight,
            "consistency_loss": settings.consistency_weight,
            "entropy": -settings.entropy_bonus,
        }
        losses = torch.stack([weights[name] * term for name, term in terms.items() if weights[name]]).sum(0)
        if settings.prioritized:
            losses = losses * importance_weights(batch, settings.importance_exponent.at(context.progress))
        context.optimize(losses.mean(), *self._optimizers.values())
        writes = [Write(TABLE, batch.ids, errors.abs())] if settings.prioritized else []
        return Outcome({name: term.detach().mean() for name, term in terms.items()}, writes)

    def terms(self, data: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        """Each item's loss terms, and the error of its first value. All are [batch]."""
        model, steps = self._model, self._settings.unroll_steps
        targets = unroll_targets(
            data["reward"], data["discount"], data["last"], data["value"], steps, self._settings.gamma
        )
        # Whatever is done in an absorbing state, it stays.
        anything = torch.randint_like(data["action"], self._actions)
        states = self._unroll(data["observation"][:, 0], data["action"].where(targets.played[:, :-1], anything))
        logits, value = (part.unflatten(0, (-1, steps + 1)) for part in model.predict(states.flatten(0, 1)))
        reward, changes = (part.unflatten(0, (-1, steps)) for part in model.transition(states[:, 1:].flatten(0, 1)))
        log_policy = logits.log_softmax(-1)

        def total(losses: Tensor, mask: Tensor) -> Tensor:
            """The first state weighs 1, and each unrolled step 1/K."""
            masked = losses * mask
            return masked[:, -steps:].mean(1) + masked[:, :-steps].sum(1)

        terms = {
            "value_loss": total(model.support.loss(value, targets.value), targets.known),
            "reward_loss": total(model.support.loss(reward, targets.reward), targets.known[:, :-1]),
            "policy_loss": total(-(data["policy"].float() * log_policy).sum(-1), targets.played),
            "entropy": total(-(log_policy.exp() * log_policy).sum(-1), targets.played),
        }
        if model.two_players:
            losses = functional.binary_cross_entropy_with_logits(
                changes, targets.mover_changes.float(), reduction="none"
            )
            terms["mover_loss"] = total(losses, targets.turn)
        if self._settings.consistency_weight:
            terms["consistency_loss"] = total(self._distance(states, data["observation"]), targets.played[:, :-1])
        return terms, targets.value[:, 0] - model.support.decode(value[:, 0].detach())

    def _unroll(self, frames: Tensor, actions: Tensor) -> Tensor:
        """[batch, K + 1, *hidden]."""
        states = [self._model.representation(frames)]
        for action in actions.unbind(1):
            # Halving the gradient at each step keeps its total into the dynamics the same for any K.
            states.append(self._model.dynamics(states[-1].lerp(states[-1].detach(), 0.5), action))
        return torch.stack(states, 1)

    def _distance(self, states: Tensor, frames: Tensor) -> Tensor:
        """[batch, K]: 1 less the cosine between an unrolled state and the observed one (Ye et al., 2021)."""
        with torch.no_grad():
            observed: Tensor = self._model.representation(frames[:, 1:].flatten(0, 1)).view_as(states[:, 1:])
        size = math.prod(states.shape[2:])  # both are normalised, so that is their squared length
        return 1 - (states[:, 1:].float() * observed).flatten(2).sum(2) / size
