"""What an algorithm offers for export."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from protocol.task import Task


@dataclass(frozen=True)
class Port:
    dtype: str
    shape: tuple[int, ...]  # without the batch's axis
    text: str


@dataclass(frozen=True)
class Graph:
    """`function` takes the inputs by name, and gives the outputs in order. One named `action` is a policy's action."""

    function: Callable[..., Sequence[Tensor]]
    inputs: Mapping[str, Port]
    outputs: Mapping[str, str]  # each one's description. That of `action` may be empty


def seen_ports(task: Task) -> dict[str, Port]:
    """A situation's `observation`, and its `legal` if the task has masks."""
    parts = ", then ".join(f"{name} {list(shape)}" for name, shape in task.layout.items())
    text = "An image, channels last, unscaled." if len(task.frame.shape) == 3 else f"Flattened{parts and ': '}{parts}."
    text = "The position, as the agent's `inputs` gives it." if task.game else text
    stack = " Stacked oldest first, and an episode's first fills the stack." if task.history > 1 else ""
    ports = {"observation": Port(task.frame.dtype, (task.history, *task.frame.shape), text + stack)}
    return ports | ({"legal": Port("bool", (task.actions,), "True for each legal action.")} if task.masked else {})
