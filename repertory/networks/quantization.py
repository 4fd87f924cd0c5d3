"""Static quantization of an ONNX model's convolutions to 8-bit integers, which CPUs multiply several times faster.

onnxruntime's own `quantize_static` takes a tenth of a second and works through files, which is too slow for an actor
that gets new weights every second.
"""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy

import numpy as np
import onnx
from onnx import helper, numpy_helper

from protocol.transport.packing import Array

# Weights have seven bits. With eight, the 16-bit sums of a CPU without VNNI instructions can overflow.
WEIGHT_LIMIT = 63
ACTIVATION_LIMIT = 255
BIAS_LIMIT = 2**30
HEADROOM = 1.2  # on each activation's measured range, for the inputs that the sample lacks
SMALLEST_RANGE = 1e-2  # keeps scales above 0 where weights or activations are all 0
EXTENSIONS = "com.microsoft"  # the domain of onnxruntime's own operators
# Quantization measures the activations' ranges on this many recent inputs, and again after so many batches.
CALIBRATION_INPUTS = 64
CALIBRATION_BATCHES = 2048


class Calibration:
    """One input from each of the latest batches, on which quantization measures the ranges of the activations."""

    def __init__(self) -> None:
        self._rows: deque[list[Array]] = deque(maxlen=CALIBRATION_INPUTS)
        self._batches = 0

    @property
    def ready(self) -> bool:
        return self._batches >= CALIBRATION_INPUTS

    def observe(self, inputs: Sequence[Array]) -> bool:
        """Keep a row of this batch. Returns whether it is time to measure, even if the weights have not changed."""
        self._rows.append([array[self._batches % len(array)].copy() for array in inputs])
        self._batches += 1
        # Early on it is due at each doubling, since all games start together and their openings are not typical.
        doubled = self._batches.bit_count() == 1
        return self.ready and (doubled or self._batches % CALIBRATION_BATCHES == 0)

    def sample(self) -> list[Array]:
        return [np.stack(rows) for rows in zip(*self._rows, strict=True)]


def quantized(model: onnx.ModelProto, run: Callable[[onnx.ModelProto], Sequence[Array]]) -> onnx.ModelProto:
    """A copy of `model` whose convolutions, and the ReLUs and skip connections between them, work on integers.

    run: gives a model's outputs on a sample of inputs. The activations' ranges are measured with it.
    """
    weights = {initializer.name: numpy_helper.to_array(initializer) for initializer in model.graph.initializer}
    results = _integer_results(model.graph, weights)
    if not results:
        return model
    converted = [node for node in model.graph.node if node.output[0] in results]
    activations = sorted(
        {name for node in converted for name in node.input if name not in weights} | {*results.values()}
    )
    probe = deepcopy(model)
    probe.graph.ClearField("output")
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in activations)
    graph = _IntegerGraph(weights, dict(zip(activations, run(probe), strict=True)))

    for node in model.graph.node:
        if node.output[0] in results:
            graph.add_integer_node(node, results[node.output[0]])
        elif node.output[0] not in results.values():
            graph.nodes.append(node)
    result = deepcopy(model)
    result.graph.ClearField("node")
    result.graph.node.extend(graph.nodes)
    result.graph.initializer.extend(graph.constants)
    result.opset_import.append(helper.make_opsetid(EXTENSIONS, 1))
    return result


def _integer_results(graph: onnx.GraphProto, weights: Mapping[str, Array]) -> dict[str, str]:
    """For the output of each node that can work on integers: that of the ReLU which alone reads it, or else itself.

    Such a ReLU needs no node, because the integers that stand for its output cannot go below 0.
    """
    readers = Counter([name for node in graph.node for name in node.input] + [value.name for value in graph.output])
    relus = {node.input[0]: node.output[0] for node in graph.node if node.op_type == "Relu"}
    results: dict[str, str] = {}
    for node in graph.node:
        convolution = node.op_type == "Conv" and all(name in weights for name in node.input[1:])
        if convolution or (node.op_type == "Add" and all(name in results.values() for name in node.input)):
            (output,) = node.output
            results[output] = relus.get(output, output) if readers[output] == 1 else output
    return results


class _IntegerGraph:
    """Collects the new graph. Each activation keeps its name as floats, and onnxruntime drops what nothing reads."""

    def __init__(self, weights: Mapping[str, Array], samples: Mapping[str, Array]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._weights = weights
        self._scales: dict[str, np.float32] = {}
        self._computed: set[str] = set()  # the activations that exist as integers so far
        for name, sample in samples.items():
            low, high = HEADROOM * sample.min(initial=0), HEADROOM * sample.max(initial=SMALLEST_RANGE)
            self._scales[name] = scale = np.float32((high - low) / ACTIVATION_LIMIT)
            self._constant(f"{name}/scale", scale)
            self._constant(f"{name}/zero", np.rint(-low / scale).astype(np.uint8))

    def add_integer_node(self, node: onnx.NodeProto, result: str) -> None:
        """Add a convolution or a sum, whose output is the activation `result`."""
        output, *scale_and_zero = _names(result)
        if node.op_type == "Add":
            inputs = [*_names(node.input[0]), *_names(node.input[1]), *scale_and_zero]
            self.nodes.append(helper.make_node("QLinearAdd", inputs, [output], domain=EXTENSIONS))
        else:
            kernel, bias = self._kernel_and_bias(node)
            inputs = [*self._as_integers(node.input[0]), *kernel, *scale_and_zero, *bias]
            self.nodes.append(helper.make_node("QLinearConv", inputs, [output]))
            self.nodes[-1].attribute.extend(node.attribute)
        self.nodes.append(helper.make_node("DequantizeLinear", _names(result), [result]))
        self._computed.add(result)

    def _as_integers(self, name: str) -> list[str]:
        output, *scale_and_zero = _names(name)
        if name not in self._computed:
            self.nodes.append(helper.make_node("QuantizeLinear", [name, *scale_and_zero], [output]))
            self._computed.add(name)
        return _names(name)

    def _kernel_and_bias(self, convolution: onnx.NodeProto) -> tuple[list[str], list[str]]:
        """Store a kernel, with a scale for each output channel, and any bias. Returns the names of each one's parts."""
        kernel, *biases = (self._weights[name] for name in convolution.input[1:])
        rows = kernel.reshape(len(kernel), -1)
        scales = np.abs(rows).max(1, initial=SMALLEST_RANGE) / np.float32(WEIGHT_LIMIT)
        input_scale = self._scales[convolution.input[0]]
        for bias in biases:  # which is stored in units of both scales, and has to fit
            scales = np.maximum(scales, np.abs(bias) / (input_scale * np.float32(BIAS_LIMIT)))
        parts = np.rint(rows / scales[:, None]).astype(np.int8).reshape(kernel.shape), scales, np.int8(0)
        prefix = convolution.output[0]
        bias_scales = scales * input_scale
        return (
            [self._constant(name, part) for name, part in zip(_names(f"{prefix}/kernel"), parts, strict=True)],
            [self._constant(f"{prefix}/bias", np.rint(bias / bias_scales).astype(np.int32)) for bias in biases],
        )

    def _constant(self, name: str, value: Array | np.generic) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def _names(tensor: str) -> list[str]:
    """The three parts of a quantized tensor, in the order in which operators take them."""
    return [f"{tensor}/integers", f"{tensor}/scale", f"{tensor}/zero"]
