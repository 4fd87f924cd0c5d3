"""Convert a torch module to an ONNX model, for CPU inference and for `repertory export`."""

import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from protocol.transport.packing import Array

BATCH_AXIS = "batch"
EXAMPLE_BATCH = 2  # exporters take an axis of size 1 for a constant


def trace(module: nn.Module, examples: Mapping[str, Array], outputs: Sequence[str] = ()) -> onnx.ModelProto:
    """Return `module` as an ONNX model that takes batches of any size.

    examples: an array, [batch, ...], under each input's name. Only its dtype and its axes after the first matter.
    outputs: the outputs' names, if they are to be named and to declare their shapes.

    Each weight that the module uses is an initializer under its `state_dict` key, so it can be replaced later.
    """
    # The exporters warn of their own internals, which a user cannot act on.
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
        inputs = {
            name: torch.from_numpy(np.zeros_like(example, shape=(EXAMPLE_BATCH, *example.shape[1:])))
            for name, example in examples.items()
        }
        model = _export(module, inputs, outputs)
        if outputs:
            _declare_output_shapes(model, module(*inputs.values()))
    return model


def _export(module: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str]) -> onnx.ModelProto:
    """Use the TorchScript exporter for as long as torch has it, and the `torch.export` one otherwise.

    For a small ResNet the first takes 0.2 s of CPU and the second 6 s, which every actor pays each time it starts.
    Torch has announced the first one's removal but not what a call will then raise, so any error selects the second.
    If that fails too, the traceback shows both errors.
    """
    try:
        return _export_with_torchscript(module, inputs, outputs)
    except Exception:
        return _export_with_torch_export(module, inputs, outputs)


def _export_with_torchscript(
    module: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str]
) -> onnx.ModelProto:
    file = io.BytesIO()
    torch.onnx.export(
        module,
        tuple(inputs.values()),
        file,  # type: ignore[arg-type]
        dynamo=False,
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_axes={name: {0: BATCH_AXIS} for name in (*inputs, *outputs)},
        do_constant_folding=False,
        keep_initializers_as_inputs=True,  # otherwise weights that happen to be equal are merged
    )
    model = onnx.load_from_string(file.getvalue())
    # Once the weights are constants instead of inputs, onnxruntime can lay them out for its kernels.
    real_inputs = sum(value.name in inputs for value in model.graph.input)
    del model.graph.input[real_inputs:]
    return model


def _export_with_torch_export(
    module: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str]
) -> onnx.ModelProto:
    arguments = tuple(inputs.values())
    shapes = torch.export.ShapesCollection()
    for argument in arguments:
        shapes[argument] = {0: torch.export.Dim.DYNAMIC}
    with _errors_only("torch.onnx"):
        program = torch.onnx.export(
            module,
            arguments,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes=shapes.dynamic_shapes(module, arguments),
            optimize=False,  # it would fold weights into constants and merge equal ones. onnxruntime optimizes anyway
            verbose=False,
        )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    del model.graph.value_info[:]  # these use the exporter's own name for the batch axis
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = BATCH_AXIS
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    return model


@contextmanager
def _errors_only(logger_name: str) -> Iterator[None]:
    """Silence a logger's warnings, such as the exporter's about each optional package that is not installed."""
    logger = logging.getLogger(logger_name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _declare_output_shapes(model: onnx.ModelProto, results: Sequence[Tensor]) -> None:
    """Copy the shapes of real results into the model, because tracing leaves some sizes unknown."""
    for value, result in zip(model.graph.output, results, strict=True):
        dtype = value.type.tensor_type.elem_type
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, [BATCH_AXIS, *result.shape[1:]]))
