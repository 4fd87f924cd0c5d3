"""Choosing the device for a role's networks, and setting up its process for fast torch code."""

import ctypes
import logging
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from protocol.errors import InputError

# Parameters of glibc's mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
DEVICE_FILES = Path("/dev")
TORCH_BUILDS = "https://pytorch.org/get-started"


def choose_device(name: str, setting: str) -> torch.device:
    """Resolve `name`, the value of the device setting called `setting`. A GPU must pass a test computation.

    Without a usable GPU, `auto` gives the CPU, and `cuda` raises InputError.
    """
    device = torch.device("cuda" if name == "auto" else name)
    if device.type != "cuda":
        return device
    index = device.index or 0
    present = gpus_present()
    fault = gpu_fault(index) if index < present else ""
    if index < present and not fault:
        return device
    if name != "auto":
        raise no_such_gpu(name, setting, present, fault)
    if fault:
        logging.getLogger(__name__).warning(cpu_instead(setting, fault))
    return torch.device("cpu")


def no_such_gpu(name: str, setting: str, usable: int, fault: str) -> InputError:
    """The error for a device setting that names a GPU which is missing, or which fails with `fault`."""
    cause = fault or f"torch {torch.__version__} finds {usable} CUDA devices"
    return InputError(f"{setting} is {name!r}, but {cause}. Use 'cpu' or 'auto' to run without it")


def cpu_instead(setting: str, fault: str) -> str:
    """The warning for an `auto` device setting that falls back to the CPU because the GPU fails with `fault`."""
    return f"Warning: {setting} 'auto' takes the CPU, because {fault}"


def gpus_present() -> int:
    """Count the GPUs, usable or not. If torch sees none, as in a CPU build, any NVIDIA device file counts as one."""
    if counted := torch.cuda.device_count():
        return counted
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return int(not hidden and any(DEVICE_FILES.glob("nvidia[0-9]*")))


def gpu_fault(index: int) -> str:
    """Try a computation on a GPU that is present. Returns why it failed and the cure, or an empty string."""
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
        if "out of memory" in cause:  # the GPU is only busy, and a role that fails for this is restarted
            return ""
        return (
            f"{opening}: {cause}. Update the NVIDIA driver, or install a torch built for an older CUDA from "
            f"{TORCH_BUILDS}, as a V100 needs. CUDA_VISIBLE_DEVICES chooses among several GPUs"
        )
    return ""


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device has bfloat16 in hardware. Emulated bfloat16 is many times slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def subnormals_as_zero() -> Iterator[None]:
    """Flush subnormal floats to zero inside the block.

    A dead unit's optimizer momentum decays into the subnormal range, where a CPU is up to ten times slower.
    """
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def prepare_process(threads: int) -> None:
    """Set torch's number of threads, and make malloc keep freed memory for reuse."""
    torch.set_num_threads(threads)
    if platform.libc_ver()[0] == "glibc":
        # By default each update's tensors go back to the system, and the page faults of getting them
        # again take a fifth of a small network's update.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 512 * 2**20)
