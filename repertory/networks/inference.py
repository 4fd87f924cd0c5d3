"""Fast forward passes for the search: mostly onnxruntime on a CPU, and torch on other devices."""

import os
import sys
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from protocol.devices import has_bfloat16
from protocol.transport.packing import Array
from repertory.networks.quantization import Calibration, quantized
from repertory.networks.tracing import trace

# Without this, onnxruntime sends telemetry over the network and leaves an identifier in the user's home folder.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

# A convolutional network takes a larger batch in slices of this size, whose activations stay in the CPU's cache.
SLICE = 64
# From this batch size, torch in bfloat16 is faster than onnxruntime on a CPU that has bfloat16 instructions.
MIN_BFLOAT16_BATCH = 64
LOG_ERRORS_ONLY = 3  # an onnxruntime severity level

# How often each network has loaded weights. All its `Inference` objects share the count, so it needs only one hook.
_load_counts: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


def _count_load(network: nn.Module, incompatible_keys: object) -> None:
    _load_counts[network] = _load_counts.get(network, 0) + 1


class _Method(nn.Module):
    """A module whose `forward` is one named method of a network, because exporters only trace `forward`."""

    def __init__(self, network: nn.Module, name: str) -> None:
        super().__init__()
        self.network = network
        self._name = name

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        outputs: Sequence[Tensor] = getattr(self.network, self._name)(*inputs)
        return outputs


class Inference:
    """Runs one method of a network on batches, with the weights of the network's latest `load_state_dict`.

    With `rounded`, a convolutional network runs in bfloat16 where that is faster. With `quantize`, its convolutions
    run in 8-bit integers on a CPU, which is faster still.
    """

    def __init__(
        self, network: nn.Module, method: str = "forward", rounded: bool = False, quantize: bool = False
    ) -> None:
        self._network = network
        self._method = _Method(network, method).train(network.training)
        self._device = next(network.parameters()).device
        convolutional = any(isinstance(layer, nn.Conv2d) for layer in network.modules())
        self._slice = SLICE if convolutional else sys.maxsize
        self._use_bfloat16 = rounded and convolutional and not quantize and has_bfloat16(self._device)
        self._calibration = Calibration() if quantize and convolutional else None
        self._model: onnx.ModelProto | None = None
        self._used: set[str] = set()  # the inputs that tracing has kept
        self._session: Any = None
        self._session_load_count = -1
        if network not in _load_counts:
            _load_counts[network] = 0
            network.register_load_state_dict_post_hook(_count_load)

    def load_count(self) -> int:
        """How often the network has loaded weights. Its outputs stay the same for as long as this does."""
        return _load_counts[self._network]

    def tensors(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Run the method on tensors, [batch, ...]. Inputs and outputs are on the network's device."""
        if self._device.type != "cpu":
            return self._method.forward(*inputs)
        outputs = self(*(tensor.numpy() for tensor in inputs))
        return [torch.from_numpy(output) for output in outputs]

    def __call__(self, *inputs: Array) -> Sequence[Array]:
        """Run the method on numpy arrays, [batch, ...]."""
        if self._device.type != "cpu":
            outputs = self.tensors(*(torch.from_numpy(array).to(self._device) for array in inputs))
            return [output.cpu().numpy() for output in outputs]
        if self._use_bfloat16 and len(inputs[0]) >= MIN_BFLOAT16_BATCH:
            with torch.autocast("cpu", torch.bfloat16):
                return [output.float().numpy() for output in self._method(*map(torch.from_numpy, inputs))]
        return self._run_onnx(inputs)

    def _run_onnx(self, inputs: Sequence[Array]) -> Sequence[Array]:
        load_count = self.load_count()
        calibration_due = self._calibration is not None and self._calibration.observe(inputs)
        if load_count != self._session_load_count or calibration_due:
            self._session = self._new_session(inputs)
            self._session_load_count = load_count
        slices = []
        for start in range(0, len(inputs[0]), self._slice):
            slices.append(self._session.run(None, self._feed([array[start : start + self._slice] for array in inputs])))
        if len(slices) == 1:
            return slices[0]  # type: ignore[no-any-return]
        return [np.concatenate(parts) for parts in zip(*slices, strict=True)]

    def _feed(self, inputs: Sequence[Array]) -> dict[str, Array]:
        return {name: array for name, array in _named(inputs).items() if name in self._used}

    def _new_session(self, inputs: Sequence[Array]) -> Any:
        """Start an onnxruntime session with the network's current weights.

        Tracing takes far longer than starting a session, so the model is traced once and only its weights are replaced.
        """
        if self._model is None:
            self._model = trace(self._method, _named(inputs))
            self._used = {value.name for value in self._model.graph.input}
        weights = self._method.state_dict()
        for initializer in self._model.graph.initializer:
            if initializer.name in weights:
                initializer.CopyFrom(onnx.numpy_helper.from_array(weights[initializer.name].numpy(), initializer.name))
        if self._calibration is None or not self._calibration.ready:
            return _session(self._model)
        sample = self._feed(self._calibration.sample())
        return _session(quantized(self._model, lambda probe: _session(probe).run(None, sample)))


def _named(inputs: Sequence[Array]) -> dict[str, Array]:
    return {f"input{index}": array for index, array in enumerate(inputs)}


def _session(model: onnx.ModelProto) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = LOG_ERRORS_ONLY
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
