"""Where, and on how many threads, a role's networks run."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from protocol.errors import InputError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def choose_device(name: str, setting: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"{setting} is {name!r}, but torch {torch.__version__} finds "
            f"{torch.cuda.device_count()} CUDA devices. Use 'cpu' or 'auto'"
        )
    return device


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is many times slower than float32."""
    if device.type == "cuda":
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
