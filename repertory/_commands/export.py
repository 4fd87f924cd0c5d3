"""`repertory export`: a checkpoint's networks as ONNX files that describe themselves."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actors.environments.actions import Choices, Continuous
from actors.environments.vector import Environments
from protocol.errors import InputError
from protocol.formats.files import write_atomically
from protocol.graphs import Graph
from repertory._api.agent import open_checkpoint
from repertory.networks.inference import dtype_of, trace

ACTION = "What `repertory.load` would play, without a search, as the environment takes it."


class _Traced(nn.Module):
    """A history of one frame has no axis in the file, and the action is the environment's."""

    def __init__(self, graph: Graph, stacked: bool, actions: Choices | Continuous | None) -> None:
        super().__init__()
        self._graph, self._stacked, self._actions = graph, stacked, actions

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        named = dict(zip(self._graph.inputs, inputs, strict=True))
        if "observation" in named and not self._stacked:
            named["observation"] = named["observation"][:, None]
        outputs = dict(zip(self._graph.outputs, self._graph.function(**named), strict=True))
        if "action" in outputs and isinstance(actions := self._actions, Choices):
            outputs["action"] = outputs["action"] + actions.start
        elif "action" in outputs and isinstance(actions, Continuous):
            middle, reach, low, high = (torch.tensor(array, dtype=torch.float32) for array in actions.mapping)
            outputs["action"] = (middle + reach * outputs["action"].reshape(-1, *low.shape)).maximum(low).minimum(high)
        return tuple(outputs.values())


def export(run: Path, checkpoint: str, out: Path, task: str | None) -> Iterator[str]:
    """Yields each file's name and description."""
    if out.suffix != ".onnx" or not out.parent.is_dir():
        raise InputError(f"--out takes a name that ends in .onnx, in a folder that exists, not {out}")
    experiment, networks, counters = open_checkpoint(run, checkpoint)
    algorithm, actions = experiment.algorithm(task), None
    graphs, stacked = algorithm.graphs(networks), algorithm.task.history > 1
    if not graphs:
        raise InputError(f"{experiment.run.algorithm['name']} cannot be exported, as it has no `graphs`")
    if not algorithm.task.game:
        with closing(Environments(algorithm.run.env, 1)) as environments:
            actions = environments.actions
    for name, graph in graphs.items():
        examples = {key: np.zeros((2, *port.shape), port.dtype) for key, port in graph.inputs.items()}
        if "observation" in examples and not stacked:
            examples["observation"] = examples["observation"][:, 0]
        model = trace(_Traced(graph, stacked, actions).eval(), examples, list(graph.outputs))
        model.doc_string = (
            f"{experiment.run.algorithm['name']} on {algorithm.task.name}, after {counters.weights.updates:,} updates"
        )
        path = out.with_suffix(f".{name}.onnx") if name else out
        lines = [f"{path}: {model.doc_string}"]
        texts = {key: port.text for key, port in graph.inputs.items()}
        for side, values, own in (("in", model.graph.input, texts), ("out", model.graph.output, graph.outputs)):
            for value in values:
                value.doc_string = own[value.name] or ACTION
                lines.append(f"  {side:<3} {value.name} {_form(value.type.tensor_type)}: {value.doc_string}")
        write_atomically(path, model.SerializeToString())
        yield from lines


def _form(tensor: Any) -> str:
    return f"{dtype_of(tensor)}[{', '.join(axis.dim_param or str(axis.dim_value) for axis in tensor.shape.dim)}]"
