"""How an algorithm describes the functions that `repertory export` writes as ONNX files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from protocol.interfaces.task import Task

DESCRIPTIONS = {  # by the kind of a part
    "image": "An image, channels last, unscaled.",
    "set": "A row for each item: 1, and then its values, flattened. Rows of zeros are padding.",
    "edges": "A row for each edge: 1, the numbers of its two nodes, and its values. Rows of zeros are padding.",
    "words": "Each word's number, as `repertory.extend.word_numbers` gives them, and then zeros.",
}


@dataclass(frozen=True)
class Port:
    """One input of an exported function."""

    dtype: str
    shape: tuple[int, ...]  # without the batch axis
    text: str  # the description that the file carries


@dataclass(frozen=True)
class Graph:
    """A batched function to export, with descriptions of its inputs and outputs.

    `function` takes `inputs` as keyword arguments, and returns tensors in the order of `outputs`. An output named
    `action` is taken to be the policy's action, and is converted to what the environment takes.
    """

    function: Callable[..., Sequence[Tensor]]
    inputs: Mapping[str, Port]
    outputs: Mapping[str, str]  # name to description. The description of `action` may be empty
    sampled: Callable[..., Sequence[Tensor]] | None = None  # as `function`, but it samples the action as actors do


def seen_ports(task: Task) -> dict[str, Port]:
    """The inputs that a policy sees: `observation`, [history, *frame], and with action masks `legal`, [actions].

    Each of `Task.parts` that is not privileged is an input too.
    """
    task = task.for_policy
    ports = {"observation": Port(task.frame.dtype, (task.history, *task.frame.shape), _describe_observation(task))}
    for name, part in task.parts.items():
        ports[name] = Port(part.frame.dtype, (task.history, *part.frame.shape), DESCRIPTIONS[part.kind])
    if task.masked:
        ports["legal"] = Port("bool", (sum(task.choices),), "True for each legal action.")
    return ports


def _describe_observation(task: Task) -> str:
    if task.game:
        text = "The position, as the agent's `inputs` gives it."
    elif len(task.frame.shape) == 3:
        text = DESCRIPTIONS["image"]
    elif task.parts:
        text = "What the other inputs leave, flattened."
    elif task.layout:
        parts = ", then ".join(f"{name} {list(shape)}" for name, shape in task.layout.items())
        text = f"Flattened: {parts}."
    else:
        text = "Flattened."
    if task.history > 1:
        text += " Frames are stacked oldest first. At an episode's start, its first frame fills the stack."
    return text
