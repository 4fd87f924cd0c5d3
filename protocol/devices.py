"""Where, and on how many threads, a role's networks run."""

import ctypes
import logging
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from protocol.errors import InputError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
DEVICE_FILES = Path("/dev")
TORCH_BUILDS = "https://pytorch.org/get-started"


def choose_device(name: str, setting: str) -> torch.device:
    """A GPU is taken only if a computation on it succeeds."""
    device = torch.device("cuda" if name == "auto" else name)
    if device.type != "cuda":
        return device
    index, present = device.index or 0, gpus_present()
    fault = gpu_fault(index) if index < present else ""
    if index < present and not fault:
        return device
    if name != "auto":
        raise no_such_gpu(name, setting, present, fault)
    if fault:
        logging.getLogger(__name__).warning(cpu_instead(setting, fault))
    return torch.device("cpu")


def no_such_gpu(name: str, setting: str, usable: int, fault: str) -> InputError:
    cause = fault or f"torch {torch.__version__} finds {usable} CUDA devices"
    return InputError(f"{setting} is {name!r}, but {cause}. Use 'cpu' or 'auto' to run without it")


def cpu_instead(setting: str, fault: str) -> str:
    return f"Warning: {setting} 'auto' takes the CPU, because {fault}"


def gpus_present() -> int:
    """Usable or not. A torch that is built without CUDA counts none, so the driver's device file also counts."""
    if counted := torch.cuda.device_count():
        return counted
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return int(not hidden and any(DEVICE_FILES.glob("nvidia[0-9]*")))


def gpu_fault(index: int) -> str:
    """Why torch cannot compute on a GPU that is present, and the cure. Empty if it can."""
    opening = f"GPU {index} is present and torch {torch.__version__} cannot use it"
    if not torch.backends.cuda.is_built():
        return f"{opening}: this torch is built without CUDA. Install a CUDA build from {TORCH_BUILDS}"
    try:
        # torch's own kernels, cuDNN and cuBLAS each support their own range of GPUs.
        images = torch.ones(2, 2, 2, 2, device=f"cuda:{index}")
        features = torch.nn.functional.conv2d(images, images).flatten(1)
        (features @ features).sum().item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        if "out of memory" in cause:  # it is only busy, and a role that finds it so is started again
            return ""
        return (
            f"{opening}: {cause}. Update the NVIDIA driver, or install a torch built for an older CUDA from "
            f"{TORCH_BUILDS}, as a V100 needs. CUDA_VISIBLE_DEVICES chooses among several GPUs"
        )
    return ""


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is many times slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def subnormals_as_zero() -> Iterator[None]:
    """A dead unit's momentum decays into the subnormal floats, on which a processor is up to ten times slower."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def prepare_process(threads: int) -> None:
    torch.set_num_threads(threads)
    if platform.libc_ver()[0] == "glibc":
        # By default each step's tensors go back to the system, and the page faults of getting them
        # again take a fifth of a small network's update.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 512 * 2**20)
