"""A network in its fastest form for acting: mostly onnxruntime on a CPU, and torch elsewhere."""

import io
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from protocol.devices import has_bfloat16
from protocol.transport.packing import Array

# Or onnxruntime reports to its makers over the network, and leaves an identifier in the user's home.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import onnxruntime

# Convolutions take larger batches in slices, whose activations stay in the processor's cache.
SLICE = 64
# From this size, torch in bfloat16 outruns onnxruntime on a processor that has hardware for it.
ROUNDED_BATCH = 64


class _Method(nn.Module):
    """One of a network's methods, as a module that can be traced."""

    def __init__(self, network: nn.Module, name: str) -> None:
        super().__init__()
        self.network, self._name = network, name

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        outputs: Sequence[Tensor] = getattr(self.network, self._name)(*inputs)
        return outputs


class Inference:
    """A method of a network, from batches to batches. It follows each `load_state_dict` of the network.

    If it may be `rounded`, a convolutional one runs in bfloat16 where that is faster.
    """

    def __init__(self, network: nn.Module, method: str = "forward", rounded: bool = False) -> None:
        self._method = _Method(network, method).train(network.training)
        self._device = next(network.parameters()).device
        convolutional = any(isinstance(layer, nn.Conv2d) for layer in network.modules())
        self._slice = SLICE if convolutional else sys.maxsize
        self._rounded = rounded and convolutional and has_bfloat16(self._device)
        self._graph: Any = None
        self._session: Any = None
        network.register_load_state_dict_post_hook(self._on_new_weights)

    def _on_new_weights(self, *_: object) -> None:
        self._session = None

    def tensors(self, *inputs: Tensor) -> Sequence[Tensor]:
        """On the network's device."""
        if self._device.type != "cpu":
            return self._method.forward(*inputs)
        return [torch.from_numpy(output) for output in self(*(tensor.numpy() for tensor in inputs))]

    def __call__(self, *inputs: Array) -> Sequence[Array]:
        if self._device.type != "cpu":
            outputs = self.tensors(*(torch.from_numpy(array).to(self._device) for array in inputs))
            return [output.cpu().numpy() for output in outputs]
        if self._rounded and len(inputs[0]) >= ROUNDED_BATCH:
            with torch.autocast("cpu", torch.bfloat16):
                return [output.float().numpy() for output in self._method(*map(torch.from_numpy, inputs))]
        self._session = self._session or self._new_session(inputs)
        parts = [
            self._session.run(
                None, {f"input{place}": array[at : at + self._slice] for place, array in enumerate(inputs)}
            )
            for at in range(0, len(inputs[0]), self._slice)
        ]
        return parts[0] if len(parts) == 1 else [np.concatenate(part) for part in zip(*parts, strict=True)]

    def _new_session(self, inputs: Sequence[Array]) -> Any:
        """Tracing takes far longer than a session does, so it is done once, and only the weights are replaced."""
        self._graph = self._graph or trace(self._method, {f"input{place}": one for place, one in enumerate(inputs)})
        weights = self._method.state_dict()
        for tensor in self._graph.graph.initializer:
            if tensor.name in weights:
                tensor.CopyFrom(onnx.numpy_helper.from_array(weights[tensor.name].numpy(), tensor.name))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        return onnxruntime.InferenceSession(self._graph.SerializeToString(), options, ["CPUExecutionProvider"])


def trace(module: nn.Module, examples: Mapping[str, Array], outputs: Sequence[str] = ()) -> Any:
    """An ONNX model whose first axes are the batch's, from inputs that have the right dtypes and other axes."""
    file = io.BytesIO()
    # The newer exporter takes seconds. Weights are kept as inputs so that equal ones are not merged.
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
        inputs = tuple(torch.from_numpy(np.zeros_like(one, shape=(2, *one.shape[1:]))) for one in examples.values())
        torch.onnx.export(
            module,
            inputs,
            file,  # type: ignore[arg-type]
            dynamo=False,
            input_names=list(examples),
            output_names=list(outputs),
            dynamic_axes={name: {0: "batch"} for name in (*examples, *outputs)},
            do_constant_folding=False,
            keep_initializers_as_inputs=True,
        )
        shapes = [result.shape[1:] for result in module(*inputs)] if outputs else []
    model = onnx.load_from_string(file.getvalue())
    # As constants, onnxruntime can lay the weights out for its kernels.
    del model.graph.input[sum(value.name in examples for value in model.graph.input) :]
    for value, shape in zip(model.graph.output, shapes, strict=False):  # tracing leaves some sizes unknown
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, ["batch", *shape]))
    return model


def dtype_of(tensor_type: Any) -> str:
    return str(onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type))
