"""The Adam and Muon optimizers, and the settings that choose between them.

The classes of `torch.optim` import torch's compiler, which adds over a second to every learner's start. And torch's
Muon always computes in bfloat16, which most CPUs emulate at a tenth of float32's speed.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Annotated, Any, TypedDict, Unpack

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adam import adam

from protocol.devices import has_bfloat16
from protocol.errors import unknown
from protocol.settings import Schedule

# The optimizer's settings, which each algorithm includes with a default of its own.
MuonScale = Annotated[
    float,
    Meta(
        ge=0, le=1000, description="Train hidden layers with Muon, at this multiple of the learning rate. 0: use Adam."
    ),
]
MuonDecay = Annotated[float, Meta(ge=0, le=1000, description="Weight decay of the layers that Muon trains.")]

MOMENTUM = 0.9
NEWTON_SCHULZ_ITERATIONS = 3
# Each iteration takes a singular value s to A s + B s^3 + C s^5, which rises steeply and levels off near 1.
A, B, C = 3.4445, -4.775, 2.0315


def orthogonalize(matrix: Tensor) -> Tensor:
    """Keep the singular vectors, and push the singular values towards 1, by Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=B, alpha=C), matrix, beta=A)
    return matrix


class OptimizerOptions(TypedDict, total=False):
    """What an optimizer may ask of `Context.optimize`. They are keys of its parameter group."""

    learning_rate: float | Schedule  # in place of `learner.learning_rate`
    learning_rate_scale: float  # a factor on the learning rate
    max_grad_norm: float  # clip this group's gradient alone, in place of `learner.max_grad_norm`. 0 is no clipping


class _SingleGroupOptimizer(Optimizer):
    """An optimizer with one parameter group, whose `lr` the learner sets before each step.

    It is `capturable`, in torch's sense: that rate may be a tensor, and a step reads nothing back to the host.

    It overrides the three methods that the learner needs and that, in `Optimizer`, import torch's compiler.
    """

    def __init__(self, parameters: Iterable[Tensor], options: OptimizerOptions) -> None:
        for name in options:
            if name not in OptimizerOptions.__annotations__:
                raise unknown(f"option of {type(self).__name__}", name, OptimizerOptions.__annotations__)
        super().__init__([{"params": list(parameters), **options}], defaults={"lr": 0.0, "capturable": True})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError(f"{type(self).__name__} takes only one parameter group")
        self.param_groups.append(self.defaults | param_group)

    def state_dict(self) -> dict[str, Any]:
        """Each parameter's state, by its index. The options are left out, because they come from the settings."""
        states = {index: self.state.get(parameter) for index, parameter in enumerate(self.param_groups[0]["params"])}
        return {"state": {index: state for index, state in states.items() if state}, "param_groups": []}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for index, state in state_dict["state"].items():
            parameter = self.param_groups[0]["params"][index]
            self.state[parameter] = {name: tensor.to(parameter.device) for name, tensor in state.items()}


class Adam(_SingleGroupOptimizer):
    """Adam (Kingma and Ba, 2015), by torch's functional form with its fused kernel. Its state is that of torch's."""

    def __init__(
        self, parameters: Iterable[Tensor], epsilon: float = 1e-8, **options: Unpack[OptimizerOptions]
    ) -> None:
        super().__init__(parameters, options)
        self._epsilon = epsilon

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = parameter.new_zeros(())
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
        adam(
            params=parameters,
            grads=[parameter.grad for parameter in parameters],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=group["lr"],
            weight_decay=0.0,
            eps=self._epsilon,
            maximize=False,
        )


class Muon(_SingleGroupOptimizer):
    """Muon (Jordan et al., 2024): SGD whose momentum is made nearly orthogonal, so that no direction dominates a step.

    It trains matrices only. A convolution's kernel counts as a matrix with one row for each output channel.
    With `scale` 1, a step is about as large as Adam's at the same learning rate.
    """

    def __init__(
        self,
        matrices: Iterable[Tensor],
        scale: float = 1.0,
        weight_decay: float = 0.0,
        **options: Unpack[OptimizerOptions],
    ) -> None:
        super().__init__(matrices, options)
        self._scale = scale
        self._weight_decay = weight_decay

    @cached_property
    def _has_bfloat16(self) -> bool:
        """Looked up at the first step, since a job's own modules move to the device after its optimizers are built."""
        return has_bfloat16(self.param_groups[0]["params"][0].device)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        # The learner sets `mixed` when it trains in mixed precision.
        dtype = torch.bfloat16 if self._has_bfloat16 and group.get("mixed") else torch.float32
        for matrix in group["params"]:
            if matrix.grad is None:
                continue
            state = self.state[matrix]
            if not state:
                state["momentum"] = torch.zeros_like(matrix)
            momentum = state["momentum"].lerp_(matrix.grad, 1 - MOMENTUM)
            direction = orthogonalize(momentum.flatten(1).to(dtype))
            matrix.mul_(1 - group["lr"] * self._weight_decay)
            # This gives the update a root mean square of about 0.2 times the learning rate, as is typical of Adam.
            step_size = group["lr"] * self._scale * 0.2 * max(direction.shape) ** 0.5
            matrix.sub_(step_size * direction.float().reshape(matrix.shape))


def optimizers_for(
    network: nn.Module, hidden: Sequence[Tensor], muon: float, decay: float = 0.0, adam_epsilon: float = 1e-8
) -> dict[str, Optimizer]:
    """Return Muon for the `hidden` weights and Adam for the rest of `network`. With `muon` 0, Adam trains all of it."""
    if not muon or not hidden:
        return {"adam": Adam(network.parameters(), adam_epsilon)}
    others = [parameter for parameter in network.parameters() if not any(parameter is weight for weight in hidden)]
    return {"adam": Adam(others, adam_epsilon), "muon": Muon(hidden, muon, decay)}
