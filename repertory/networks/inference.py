"""A network in its fastest form for acting: onnxruntime on a CPU, torch elsewhere."""

import io
import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from protocol.packing import Array

# Or onnxruntime reports to its makers over the network, and leaves an identifier in the user's home.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import onnxruntime

# Larger batches are run in slices, whose activations stay in the processor's cache.
SLICE = 64


class _Method(nn.Module):
    """One of a network's methods, as a module that can be traced."""

    def __init__(self, network: nn.Module, name: str) -> None:
        super().__init__()
        self.network, self._name = network, name

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        outputs: Sequence[Tensor] = getattr(self.network, self._name)(*inputs)
        return outputs


class Inference:
    """A method of a network, from batches to batches. It follows each `load_state_dict` of the network."""

    def __init__(self, network: nn.Module, method: str = "forward") -> None:
        self._method = _Method(network, method).train(network.training)
        self._device = next(network.parameters()).device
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
        self._session = self._session or self._new_session(inputs)
        parts = [
            self._session.run(None, {f"input{place}": array[at : at + SLICE] for place, array in enumerate(inputs)})
            for at in range(0, len(inputs[0]), SLICE)
        ]
        return parts[0] if len(parts) == 1 else [np.concatenate(part) for part in zip(*parts, strict=True)]

    def _new_session(self, inputs: Sequence[Array]) -> Any:
        """Tracing takes far longer than a session does, so it is done once, and only the weights are replaced."""
        self._graph = self._graph or self._trace(inputs)
        weights = self._method.state_dict()
        for tensor in self._graph.graph.initializer:
            if tensor.name in weights:
                tensor.CopyFrom(onnx.numpy_helper.from_array(weights[tensor.name].numpy(), tensor.name))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        return onnxruntime.InferenceSession(self._graph.SerializeToString(), options, ["CPUExecutionProvider"])

    def _trace(self, inputs: Sequence[Array]) -> Any:
        file, names = io.BytesIO(), [f"input{place}" for place in range(len(inputs))]
        # The newer exporter takes seconds. Weights are kept as inputs so that equal ones are not merged.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning), torch.inference_mode(False):
            torch.onnx.export(
                self._method,
                tuple(torch.from_numpy(np.zeros_like(array, shape=(2, *array.shape[1:]))) for array in inputs),
                file,  # type: ignore[arg-type]
                dynamo=False,
                input_names=names,
                dynamic_axes={name: {0: "batch"} for name in names},
                do_constant_folding=False,
                keep_initializers_as_inputs=True,
            )
        model = onnx.load_from_string(file.getvalue())
        del model.graph.input[len(names) :]  # as constants, onnxruntime can lay the weights out for its kernels
        return model
