"""Adam and Muon.

torch's own import its compiler, which takes as long as importing torch. And its Muon always computes in bfloat16, which
most processors emulate at a tenth of the speed.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.optim import Optimizer

from protocol.devices import has_bfloat16

# The optimizer's settings, which each algorithm includes with a default of its own.
MuonScale = Annotated[
    float,
    Meta(
        ge=0, le=1000, description="Train hidden layers with Muon, at this multiple of the learning rate. 0: use Adam."
    ),
]
MuonDecay = Annotated[float, Meta(ge=0, le=1000, description="Weight decay of the layers that Muon trains.")]

MOMENTUM = 0.9
ITERATIONS = 3
# Each iteration takes a singular value s to a s + b s^3 + c s^5, which rises steeply and levels off near 1.
A, B, C = 3.4445, -4.775, 2.0315


def orthogonalize(matrix: Tensor) -> Tensor:
    """Keep the singular vectors, and push the singular values towards 1 (Newton-Schulz)."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=B, alpha=C), matrix, beta=A)
    return matrix


class _Plain(Optimizer):
    """One group of parameters, and only the methods that the learner calls."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.state, self.param_groups = defaultdict(dict), [{"params": list(parameters), "lr": 0.0}]

    def state_dict(self) -> dict[str, Any]:
        states = {index: self.state.get(parameter) for index, parameter in enumerate(self.param_groups[0]["params"])}
        return {"state": {index: state for index, state in states.items() if state}, "param_groups": []}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for index, state in state_dict["state"].items():
            parameter = self.param_groups[0]["params"][index]
            self.state[parameter] = {name: tensor.to(parameter.device) for name, tensor in state.items()}


class Adam(_Plain):
    """Kingma and Ba, 2015, by torch's fused kernel."""

    def __init__(self, parameters: Iterable[Tensor], epsilon: float) -> None:
        super().__init__(parameters)
        self._options: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": epsilon, "weight_decay": 0.0}

    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        for parameter in (parameter for parameter in parameters if parameter not in self.state):
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self.state[parameter] = {"step": parameter.new_zeros(()), **moments}
        states, gradients = [self.state[one] for one in parameters], [one.grad for one in parameters]
        steps, means, squares = ([state[name] for state in states] for name in ("step", "exp_avg", "exp_avg_sq"))
        if parameters:
            with torch.no_grad():
                torch._foreach_add_(steps, 1)
                tensors: Any = (parameters, gradients, means, squares, [], steps)
                torch._fused_adam_(*tensors, lr=group["lr"], amsgrad=False, maximize=False, **self._options)


class Muon(_Plain):
    """Momentum, made nearly orthogonal, so that no direction dominates a step (Jordan et al., 2024).

    It is for matrices, and kernels taken as one row for each output.
    With `scale` 1, a step is about as large as Adam's at the same learning rate.
    """

    def __init__(self, matrices: Iterable[Tensor], scale: float, weight_decay: float) -> None:
        super().__init__(matrices)
        self._scale, self._weight_decay = scale, weight_decay
        self._has_bfloat16 = has_bfloat16(self.param_groups[0]["params"][0].device)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        dtype = torch.bfloat16 if self._has_bfloat16 and group.get("mixed") else torch.float32
        for matrix in group["params"]:
            state = self.state[matrix]
            if not state:
                state["momentum"] = torch.zeros_like(matrix)
            direction = orthogonalize(state["momentum"].lerp_(matrix.grad, 1 - MOMENTUM).flatten(1).to(dtype))
            matrix.mul_(1 - group["lr"] * self._weight_decay)
            rate = group["lr"] * self._scale * 0.2 * max(direction.shape) ** 0.5
            matrix.add_(direction.float().reshape(matrix.shape), alpha=-rate)


def optimizers_for(
    network: nn.Module, hidden: Sequence[Tensor], muon: float, decay: float = 0.0, adam_epsilon: float = 1e-8
) -> dict[str, Optimizer]:
    """Muon for the `hidden` weights, unless its scale `muon` is 0, and Adam for the rest."""
    hidden = hidden if muon else []
    others = [parameter for parameter in network.parameters() if not any(parameter is weight for weight in hidden)]
    return {"adam": Adam(others, adam_epsilon), **({"muon": Muon(hidden, muon, decay)} if hidden else {})}
