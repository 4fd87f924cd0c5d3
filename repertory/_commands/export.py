"""`repertory export`: write a checkpoint's networks as ONNX files that describe their inputs and outputs."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from actors.environments.actions import Choices, Continuous
from actors.environments.vector import Environments
from protocol.errors import InputError
from protocol.formats.files import write_atomically
from protocol.graphs import Graph
from repertory._api.agent import open_checkpoint
from repertory.networks.tracing import trace

ACTION_DESCRIPTION = "What `repertory.load` would play, without a search, as the environment takes it."


class _Exported(nn.Module):
    """A graph as its file presents it.

    Unless frames are `stacked`, the observation has no history axis. The action is the one that the environment takes.
    """

    def __init__(self, graph: Graph, stacked: bool, actions: Choices | Continuous | None) -> None:
        super().__init__()
        self._graph = graph
        self._stacked = stacked
        self._actions = actions

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        named = dict(zip(self._graph.inputs, inputs, strict=True))
        if "observation" in named and not self._stacked:
            named["observation"] = named["observation"][:, None]
        outputs = dict(zip(self._graph.outputs, self._graph.function(**named), strict=True))
        if "action" in outputs:
            outputs["action"] = self._environment_action(outputs["action"])
        return tuple(outputs.values())

    def _environment_action(self, action: Tensor) -> Tensor:
        """Shift a discrete action to its space's start, or scale a continuous one and clip it to its bounds."""
        if isinstance(self._actions, Choices):
            return action + self._actions.start
        if isinstance(self._actions, Continuous):
            middle, half_range, low, high = (torch.tensor(part, dtype=torch.float32) for part in self._actions.mapping)
            scaled = middle + half_range * action.reshape(-1, *low.shape)
            return scaled.maximum(low).minimum(high)
        return action


def export(run: Path, checkpoint: str, out: Path, task: str | None) -> Iterator[str]:
    """Write one file for each of the algorithm's graphs, and yield lines that describe the files."""
    if out.suffix != ".onnx" or not out.parent.is_dir():
        raise InputError(f"--out takes a name that ends in .onnx, in a folder that exists, not {out}")
    experiment, networks, counters = open_checkpoint(run, checkpoint)
    algorithm = experiment.algorithm(task)
    algorithm_name = experiment.run.algorithm["name"]
    graphs = algorithm.graphs(networks)
    if not graphs:
        raise InputError(f"{algorithm_name} cannot be exported, as it has no `graphs`")
    actions = None
    if not algorithm.task.game:
        with closing(Environments(algorithm.run.env, 1)) as environments:
            actions = environments.actions
    for name, graph in graphs.items():
        model = _to_onnx(graph, algorithm.task.history > 1, actions)
        model.doc_string = f"{algorithm_name} on {algorithm.task.name}, after {counters.weights.updates:,} updates"
        path = out.with_suffix(f".{name}.onnx") if name else out
        write_atomically(path, model.SerializeToString())
        yield f"{path}: {model.doc_string}"
        for value in model.graph.input:
            yield f"  in  {_describe(value)}"
        for value in model.graph.output:
            yield f"  out {_describe(value)}"


def _to_onnx(graph: Graph, stacked: bool, actions: Choices | Continuous | None) -> onnx.ModelProto:
    """Trace a graph, and attach its description to each input and output."""
    examples = {name: np.zeros((1, *port.shape), port.dtype) for name, port in graph.inputs.items()}
    if "observation" in examples and not stacked:
        examples["observation"] = examples["observation"][:, 0]
    model = trace(_Exported(graph, stacked, actions).eval(), examples, list(graph.outputs))
    for value in model.graph.input:
        value.doc_string = graph.inputs[value.name].text
    for value in model.graph.output:
        value.doc_string = graph.outputs[value.name] or ACTION_DESCRIPTION
    return model


def _describe(value: onnx.ValueInfoProto) -> str:
    """An input or output as `name dtype[shape]: description`."""
    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    shape = ", ".join(axis.dim_param or str(axis.dim_value) for axis in tensor.shape.dim)
    return f"{value.name} {dtype}[{shape}]: {value.doc_string}"
