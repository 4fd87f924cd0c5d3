"""An LSTM core, run over sequences in which episodes may start at any step."""

import torch
from torch import Tensor, nn

LONGEST_INITIAL_MEMORY = 32  # steps


def chrono_lstm(inputs: int, units: int) -> nn.LSTMCell:
    """An LSTM whose units start with memories of different lengths (Tallec and Ollivier, 2018).

    With torch's own initialisation, every unit forgets half of its cell at each step.
    """
    core = nn.LSTMCell(inputs, units)
    input_gate, forget_gate, _, _ = core.bias_ih.data.chunk(4)
    forget_gate.uniform_(1, LONGEST_INITIAL_MEMORY - 1).log_()
    input_gate.copy_(-forget_gate)
    return core


def unroll_lstm(core: nn.LSTMCell, inputs: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return the outputs, [batch, time, units], and the state after the last step.

    inputs: [batch, time, features]. first: [batch, time], True at an episode's start, where the state is reset.
    state: [batch, 2 * units], the LSTM's output and then its cell.
    """
    output, cell = state.chunk(2, 1)
    outputs = []
    # In float32, as actors run it. The cell state is a running sum, and bfloat16 would drop its small terms.
    with torch.autocast("cuda" if inputs.is_cuda else "cpu", enabled=False):
        continues = (~first)[..., None].float()
        for step_inputs, keep in zip(inputs.float().unbind(1), continues.unbind(1), strict=True):
            output, cell = core(step_inputs, (output * keep, cell * keep))
            outputs.append(output)
    return torch.stack(outputs, 1), torch.cat([output, cell], 1)
