"""A stand-in for CUDA. The numbers stay on the CPU, but each storage has a place, and places must not be mixed.

It finds a tensor that was left on the host, or handed to NumPy from the device. It says nothing of kernels or speed.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from deploy.gpus import Gpus

CUDA = torch.device("cuda", 0)
PLACE_PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
# These take tensors from both places on a real GPU too.
CROSSING = {"copy_", "__set__", "view_as", "expand_as", "_has_compatible_shallow_copy_type"}
INDEXING = {"__getitem__", "__setitem__"}


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def is_on_device(tensor):
    return hasattr(tensor.untyped_storage(), "is_pretended")


def put_on_device(result):
    for tensor in tensors_in(result):
        tensor.untyped_storage().is_pretended = True
    return result


def moved(tensor, *args, device=None, dtype=None, copy=False, non_blocking=False, **layout):
    """`Tensor.to`. A change of place makes a copy, as the two places cannot share a storage."""
    wanted = is_on_device(tensor)
    for argument in (*args, device):
        if isinstance(argument, torch.Tensor):
            wanted, dtype = is_on_device(argument), argument.dtype
        elif isinstance(argument, str | torch.device):
            wanted = torch.device(argument).type == "cuda"
        elif isinstance(argument, torch.dtype):
            dtype = argument
    result = tensor.to(dtype=dtype, copy=copy or wanted != is_on_device(tensor), **layout)
    return put_on_device(result) if wanted else result


def check_places(name, tensors):
    """A single number may come from the host, and so may an index into a tensor on the device."""
    if name in ("numpy", "__array__"):
        raise TypeError("a tensor on the GPU cannot become a NumPy array")
    crosses = name in CROSSING or (name in INDEXING and is_on_device(tensors[0]))
    if not crosses and any(tensor.ndim and tensor.numel() and not is_on_device(tensor) for tensor in tensors):
        raise RuntimeError(f"{name} was given tensors on the GPU and on the CPU")


class Places(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        if name == "to":
            return moved(*args, **kwargs)
        if name == "cpu":
            return moved(args[0], "cpu")
        if name == "pin_memory":
            return args[0].clone()
        tensors = tensors_in(args, kwargs)
        on_device = any(map(is_on_device, tensors))
        if on_device and name == "__get__" and function.__self__.__name__ in PLACE_PROPERTIES:
            return PLACE_PROPERTIES[function.__self__.__name__]
        if on_device:
            check_places(name, tensors)
        if kwargs.get("device") is not None:
            on_device = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = "cpu"
        result = function(*args, **kwargs)
        return put_on_device(result) if on_device and name != "copy_" else result


@contextmanager
def pretend_cuda():
    """Inside the block this machine has one GPU, without bfloat16, whose work is always finished."""
    finished = SimpleNamespace(query=lambda: True, synchronize=lambda: None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(record_event=lambda: finished))
        patch.setattr(torch.cuda, "device", lambda _: nullcontext())
        patch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: False)
        patch.setattr("protocol.devices.gpus_present", lambda: 1)
        patch.setattr("protocol.devices.gpu_fault", lambda index: "")
        for module in ("deploy.gpus", "deploy.roles"):
            patch.setattr(f"{module}.survey_gpus", lambda: Gpus(1, ""))
        with Places():
            yield
