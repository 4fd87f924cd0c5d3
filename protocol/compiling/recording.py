"""Records the operators that one call of a function runs, its backward pass included, as straight-line Python.

Torch's own tracers import its compiler, which would cost every learner and actor seconds and hundreds of megabytes.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakTensorKeyDictionary

Tensors = Mapping[str, Tensor]
Function = Callable[[Tensors], Tensors]
aten = torch.ops.aten
HOST_READ = "it reads a tensor's value back to Python"


@dataclass(frozen=True)
class Recording:
    """`source` defines `step`, which takes the function's inputs and then `captured`, and returns its outputs."""

    source: str
    captured: Sequence[Tensor]  # the other tensors that it read or changed, such as weights and optimizer state
    outputs: Sequence[str]
    operators: int
    convolved: int  # the multiplications in its forward convolutions
    fault: str  # why `step` cannot stand in for the function, or nothing

    def repeats(self, other: "Recording") -> bool:
        """Whether both ran the same operators, with the same constants, on the same memory."""
        if self.source != other.source:
            return False
        pairs = zip(self.captured, other.captured, strict=True)
        return all(ours.data_ptr() == theirs.data_ptr() or _equal(ours, theirs) for ours, theirs in pairs)


def _equal(ours: Tensor, theirs: Tensor) -> bool:
    """As a constant is that the function builds anew in each call."""
    return ours.shape == theirs.shape and torch.equal(ours, theirs)


def record(function: Function, inputs: Tensors) -> tuple[Tensors, Recording]:
    """Call `function`, with all its effects, and return its outputs and the recording."""
    # Copies, so that no two share memory.
    inputs = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in inputs.items()}
    recorder = _Recorder(list(inputs.values()))
    with _HostReads(recorder), recorder:
        outputs = function(inputs)
    returned = recorder.text(list(outputs.values()))
    lines = [f"def step({', '.join(recorder.parameters)}):", *_freeing([*recorder.lines, f"return {returned}"])]
    captured = [tensor.detach() for tensor in recorder.captured]
    return outputs, Recording(
        "\n    ".join(lines), captured, list(outputs), len(recorder.lines), recorder.convolved, recorder.fault
    )


def _freeing(lines: Sequence[str]) -> Iterator[str]:
    """The lines, with each tensor deleted after its last use, so that they need no more memory than the function."""
    last_uses = {name: index for index, line in enumerate(lines) for name in re.findall(r"\bt\d+\b", line)}
    for index, line in enumerate(lines[:-1]):
        yield line
        yield from (f"del {name}" for name in dict.fromkeys(re.findall(r"\bt\d+\b", line)) if last_uses[name] == index)
    yield lines[-1]


def define(source: str) -> Callable[..., list[Tensor]]:
    """The function `step` of a recording's source."""
    namespace: dict[str, Any] = {"torch": torch}
    exec(source, namespace)
    step: Callable[..., list[Tensor]] = namespace["step"]
    return step


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        TorchDispatchMode.__init__(self)
        self.lines: list[str] = []
        self.captured: list[Tensor] = []
        self.convolved = 0
        self.fault = ""
        self._names = WeakTensorKeyDictionary()
        self._numbers = count()
        self._addresses: set[int] = set()
        self.parameters = [self._name(tensor) for tensor in inputs]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        arguments = [*map(self.text, args), *(f"{name}={self.text(value)}" for name, value in kwargs.items())]
        result = operator(*args, **kwargs)
        if torch.Tag.data_dependent_output in operator.tags:
            self.fault = HOST_READ
        elif _has_dynamic_shape(operator, args):
            self.fault = f"the shape that {operator} gives depends on the values"
        if operator in (aten.convolution.default, aten.conv2d.default):
            self.convolved += result.numel() * math.prod(args[1].shape[1:])
        if operator is aten.lift_fresh.default:  # a new constant, which the function is free to change
            operator = aten.clone.default
        if operator.namespace != "profiler":
            self.lines.append(f"{self._target(result)} = torch.ops.{operator}({', '.join(arguments)})")
        return result

    def text(self, value: Any) -> str:
        """An argument as source code."""
        if isinstance(value, Tensor):
            if value not in self._names:
                self._capture(value)
            return str(self._names[value])
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.text, value))}]"
        if isinstance(value, torch.device):
            return f"torch.{value!r}"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if isinstance(value, torch.Generator):
            self.fault = "it draws from a generator of its own"
        return repr(value)

    def _capture(self, tensor: Tensor) -> None:
        if tensor.layout != torch.strided:
            self.fault = "it keeps a sparse tensor"
        elif tensor.numel():
            address = tensor.untyped_storage().data_ptr()
            if address in self._addresses:
                self.fault = "it keeps two tensors that share memory"
            self._addresses.add(address)
        self.captured.append(tensor)
        self.parameters.append(self._name(tensor))

    def _target(self, result: Any) -> str:
        """The left side of the assignment of an operator's result."""
        if isinstance(result, list | tuple):
            return f"[{', '.join(map(self._target, result))}]"
        return self._name(result) if isinstance(result, Tensor) else "_"

    def _name(self, tensor: Tensor) -> str:
        self._names[tensor] = name = f"t{next(self._numbers)}"
        return name


class _HostReads(TorchFunctionMode):
    """Notices the reads that are no operators."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            self._recorder.fault = HOST_READ
        return function(*args, **kwargs or {})


def _has_dynamic_shape(operator: Any, args: Sequence[Any]) -> bool:
    if operator is aten.index.Tensor:  # only with a mask for an index
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.dynamic_output_shape in operator.tags
