"""AlphaZero (Silver et al., 2018): learn the search's policy and the game's outcome from self-play."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Generic, TypeVar, cast

import numba
import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.optim import Optimizer

from protocol.errors import InputError
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.clock import Clock
from protocol.interfaces.game import Game
from protocol.interfaces.graphs import Graph
from protocol.interfaces.job import Columns, Context, Job, Loss, Outcome, Read, Update
from protocol.interfaces.policy import Explore
from protocol.interfaces.task import Cut, Task
from protocol.settings import Settings
from protocol.tables import Batch, Chunks, Field, TableSpec
from protocol.transport.packing import Array
from repertory.algorithms.symmetry import RandomSymmetry
from repertory.networks.bodies import check_body
from repertory.networks.distributions import ILLEGAL_LOGIT
from repertory.networks.inference import Inference
from repertory.networks.optimizers import MuonScale, optimizers_for
from repertory.networks.policy_value import PolicyValue, ResidualMLP, ResNet, planes_loss
from repertory.search.evaluation_cache import EvaluationCache
from repertory.search.game_model import Evaluate, GameModel
from repertory.search.graph import bare_policy
from repertory.search.loop import SearchSettings
from repertory.search.policy import SearchPolicy

TABLE = "positions"


class AlphaZeroSettings(SearchSettings, frozen=True):
    body: Annotated[
        str,
        Meta(
            description="`mlp`, `resnet`, or `module:Name` of your own network, which dense residual blocks follow. "
            "`auto`: `resnet` for a board of 16 cells or more, and otherwise `mlp`."
        ),
    ] = "auto"
    blocks: Annotated[
        int, Meta(ge=0, le=100, description="Number of residual blocks, each of two layers. 0: sized from the game.")
    ] = 0
    width: Annotated[
        int, Meta(ge=0, le=16_384, description="Channels or units of each residual block. 0: sized from the game.")
    ] = 0
    outcome_weight: Annotated[
        float,
        Meta(
            ge=0,
            le=1,
            description="Lambda of the value target: 1 is the game's outcome, and 0 the search's value of the "
            "position.",
        ),
    ] = 0.9
    value_weight: Annotated[
        float, Meta(ge=0, le=1000, description="Weight of the value loss. The policy loss has weight 1.")
    ] = 1.0
    final_weight: Annotated[
        float,
        Meta(
            ge=0,
            le=1000,
            description="Weight of the loss for predicting the last position that the mover will see, such as who will "
            "own each cell. Only for a ResNet on a game with compiled rules.",
        ),
    ] = 0.0
    l2: Annotated[
        float, Meta(ge=0, le=1000, description="Weight of the L2 penalty, the sum of the squared weights.")
    ] = 1e-6
    muon: MuonScale = 1.0
    sweep: Annotated[bool, Meta(description="Learn in shuffled passes over replay, without replacement.")] = False
    cache_megabytes: Annotated[
        int,
        Meta(
            ge=0,
            le=100_000,
            description="Size of the cache of a network's evaluations, which all the games of a process share, and "
            "which new weights empty. 0: no cache.",
        ),
    ] = 0


A = TypeVar("A", bound=AlphaZeroSettings)


class AlphaZero(Algorithm[A], Generic[A]):
    """Actors play both sides with a tree search on the game's rules. Replay holds one item for each move."""

    settings_type = AlphaZeroSettings
    mixed_precision = True
    scored_by: tuple[str, ...] = ("evaluation_simulations", "evaluation_rule")
    recorded_by = ("outcome_weight",)
    defaults: ClassVar[Mapping[str, Any]] = {
        "algorithm.value_scale": 1,
        "actors.environments": 128,
        "actors.opening_moves": 4,
        "replay.max_bytes": 2_000_000_000,
        "replay.samples_per_insert": 6,
        "learner.learning_rate": {"start": 3e-3, "end": 1e-4},
        "learner.publish_every": 20,
        "learner.log_seconds": 10,
        "evaluation.league_games": 4096,
        "evaluation.share": 0.03,
        "stop.minutes": 10,
    }

    def __init__(self, settings: A, run: Settings, task: Task) -> None:
        super().__init__(settings, run, task)
        if task.game is None:
            raise InputError(
                f"AlphaZero searches with a game's rules, and {task.name!r} is a Gymnasium environment. "
                "Give --env openspiel:GAME, or a GameState of your own"
            )
        self.game: Game = task.game
        frame = self.game.frame
        self.fields = {name: task.row_fields()[name] for name in ("observation", "legal")}  # what the learner reads
        self.fields |= {"policy": Field("float16", (self.game.actions,)), "value": Field("float32")}
        if settings.final_weight and frame.dtype == "bool":
            self.fields["final"] = frame

    @property
    def cut(self) -> Cut:
        return self.whole_games()

    def networks(self) -> nn.ModuleDict:
        return nn.ModuleDict({"network": self.network(self.settings.body, self.settings.blocks, self.settings.width)})

    def network(self, body: str, blocks: int, width: int) -> PolicyValue:
        """Build a policy-value network. `blocks` and `width` are sized from the game where they are 0."""
        check_body(body, ("auto", "mlp", "resnet"))
        frame, actions = self.game.frame, self.game.actions
        cells = math.prod(frame.shape[:2]) if len(frame.shape) == 3 else 0
        if body == "auto":
            body = "resnet" if cells >= 16 else "mlp"
        if body != "resnet":
            default_width = 128 if math.prod(frame.shape) <= 128 else 256
            return ResidualMLP(frame, actions, blocks or 2, width or default_width, body)
        if not cells:
            raise InputError(f"a ResNet body needs a board, and {self.game.name} shows a vector. Use 'mlp' or 'auto'")
        # Deep enough for the middle of the board to see its edges.
        default_blocks = max(2, max(frame.shape[:2]) // 3)
        return ResNet(frame, actions, blocks or default_blocks, width or 32, predicts_final="final" in self.fields)

    def tables(self) -> dict[str, TableSpec]:
        return {TABLE: self.table(self.fields, order="sweep" if self.settings.sweep else "uniform")}

    def policy(self, networks: nn.ModuleDict, explore: Explore | None) -> SearchPolicy:
        model = GameModel(self.game, self.inference(networks["network"], explore))
        return SearchPolicy(model, self.task, self.settings, explore)

    def inference(self, network: nn.Module, explore: Explore | None) -> Evaluate:
        """Wrap a network for the search. Self-play may use bfloat16 or integers; evaluation never does."""
        self_play = explore is not None
        rounded = self_play and self.run.learner.precision != "float32"
        inference = Inference(network, rounded=rounded, quantize=self_play and self.settings.quantize)
        if not self.settings.cache_megabytes:
            return inference
        return EvaluationCache(inference, inference.load_count, 1e6 * self.settings.cache_megabytes)

    def record(self, chunks: Chunks) -> dict[str, Chunks]:
        """Replace the search's values by value targets, and drop each game's `last` row, which has no move."""
        rows = chunks.rows
        is_move = ~rows["last"]
        assert chunks.lengths is not None
        reward = rows["reward"] / self.game.max_return
        rows["value"] = value_targets(
            reward, rows["discount"], rows["last"], rows["value"], self.settings.outcome_weight
        )
        if "final" in self.fields:
            rows["final"] = rows["observation"][final_rows(rows["discount"], rows["last"])]
        kept = {name: rows[name][is_move] for name in self.fields}
        return {TABLE: Chunks(kept, chunks.lengths - 1, per_chunk=chunks.per_chunk)}

    def jobs(self, networks: nn.ModuleDict) -> Mapping[str, Job]:
        read = Read(TABLE, self.run.learner.batch_size, list(self.fields))
        return {"network": AlphaZeroJob(networks["network"], self.game, self.settings, read)}

    def graphs(self, networks: nn.ModuleDict) -> dict[str, Graph]:
        return {"": bare_policy(self.task, lambda observation: networks["network"](observation[:, 0]))}


@numba.njit(cache=True)
def value_targets(reward: Array, discount: Array, last: Array, search_value: Array, lambda_: float) -> Array:
    """Lambda-returns over the search's values, for whole games laid end to end. All are [rows].

    The discount is -1 where the other player moves next. A truncated game bootstraps from its `last` row's value.
    """
    targets = search_value.astype(np.float32)
    for row in range(len(reward) - 2, -1, -1):
        if not last[row]:
            targets[row] += lambda_ * (reward[row] + discount[row] * targets[row + 1] - targets[row])
    return targets


@numba.njit(cache=True)
def final_rows(discount: Array, last: Array) -> Array:
    """For each row of whole games laid end to end: the row of that player's last move in that game. All are [rows]."""
    finals = np.arange(len(last))
    own = other = -1  # the answers for the player who moves at the following row, and for the other, once known
    for row in range(len(last) - 1, -1, -1):
        if last[row]:
            own = other = -1
            continue
        if discount[row] < 0:
            own, other = other, own
        if own < 0:
            own = row
        finals[row] = own
    return finals


class AlphaZeroJob:
    """Trains a network on the search's policies and the value targets, under random symmetries of the board.

    `prefix` starts the name of each metric, so that two of these jobs can share a log.
    """

    def __init__(
        self, network: nn.Module, game: Game, settings: AlphaZeroSettings, read: Read, prefix: str = ""
    ) -> None:
        self._network = cast(PolicyValue, network)
        self._settings = settings
        self._prefix = prefix
        self._update = Update(self.loss, optimizers_for(network, self._network.hidden_weights(), settings.muon))
        self._weights = [parameter for parameter in network.parameters() if parameter.ndim > 1]
        self.reflect = RandomSymmetry(game.symmetries, self._weights[0].device)
        self.reads = {TABLE: read}
        self.state: dict[str, nn.Module | Optimizer] = {**self._update.optimizers}

    def step(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Outcome:
        metrics = context.apply(self._update, batches[TABLE].data).metrics
        return Outcome({self._prefix + name: value for name, value in metrics.items()})

    def loss(self, data: Columns, clock: Clock) -> Loss:
        losses = self.losses(self.reflect(data))
        total = losses["policy_loss"] + self._settings.value_weight * losses["value_loss"] + losses["l2_loss"]
        if "final_loss" in losses:
            total = total + self._settings.final_weight * losses["final_loss"]
        return Loss(total, losses)

    def losses(self, data: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the batch's policy cross-entropy, squared value error, L2 penalty and any final loss, as scalars."""
        features = self._network.encode(data["observation"][:, None])
        logits, values = self._network.judge(features)
        log_policy = logits.masked_fill(~data["legal"], ILLEGAL_LOGIT).log_softmax(1)
        losses = {
            "policy_loss": -(data["policy"].float() * log_policy).sum(1).mean(),
            "value_loss": (values - data["value"]).square().mean(),
            "l2_loss": self._settings.l2 * torch.stack([weight.square().sum() for weight in self._weights]).sum(),
        }
        if self._network.final:
            final_logits = self._network.final(features).permute(0, 2, 3, 1)
            losses["final_loss"] = planes_loss(final_logits, data["final"]).mean()
        return losses
