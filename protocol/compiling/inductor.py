"""The process that turns a recording into a shared library, with torch's ahead-of-time compiler.

It reads its job as a line of JSON, and ends with all its children once its standard input closes.
"""

import fcntl
import json
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # a process that waits for the lock needs no torch
    from torch import Tensor

LIBRARY = "step.so"
MAX_COMPILERS = 4
NICENESS = 10  # as an actor has, so that the learner keeps its core
PARALLEL_ELEMENTS = 2**16  # the size from which a loop is divided among the threads that torch has when it runs
OPTIONS = {
    "fallback_random": True,  # the same random numbers as eager torch, or the two could not be compared
    "cpp.use_decompose_tanh": True,
    "cpp.enable_floating_point_contract_flag": "fast",
    "aot_inductor.precompile_headers": False,  # they take 400 MB, and save a fifth of the time
    "aot_inductor.compile_wrapper_opt_level": "O0",  # the wrapper only calls the kernels
    "cpp.vec_isa_ok": True,  # trying each instruction set first takes seconds
    "compile_threads": 1,
}


def adam(
    parameters: "list[Tensor]",
    gradients: "list[Tensor]",
    means: "list[Tensor]",
    squares: "list[Tensor]",
    largest_squares: "list[Tensor]",
    steps: "list[Tensor]",
    *,
    lr: "Tensor",
    beta1: float,
    beta2: float,
    eps: float,
    **others: Any,
) -> None:
    """Torch's fused Adam in plain operators, which the compiler can join with the rest of the step."""
    if largest_squares or any(others.values()):
        raise NotImplementedError(f"Adam with {others}")
    import torch

    # Stacked, or the compiler would compute the powers again for each element of a parameter.
    counts = torch.stack(steps).double()
    factors = torch.stack([lr / (1 - beta1**counts), (1 - beta2**counts).rsqrt()], 1).float()
    for parameter, gradient, mean, square, own in zip(parameters, gradients, means, squares, factors, strict=True):
        step_size, correction = own
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        parameter.sub_(step_size * mean / (square.sqrt() * correction + eps))


def norms(tensors: "list[Tensor]", order: float = 2) -> "list[Tensor]":
    return [tensor.norm(order) for tensor in tensors]


def affine(bias: "Tensor", left: "Tensor", right: "Tensor", *, beta: float = 1, alpha: float = 1) -> "Tensor":
    """`addmm`, whose sum then joins the activation that follows."""
    return beta * bias + alpha * (left @ right)


# The operators that the compiler would only call, and not join with their neighbours.
SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "torch.ops.aten._fused_adam_.tensor_lr(": adam,
    "torch.ops.aten._foreach_norm.Scalar(": norms,
    "torch.ops.aten.addmm.default(": affine,
}


def build(job: dict[str, Any], library: Path) -> None:
    import torch
    from torch._inductor import aot_compile

    from protocol.compiling.recording import define

    source = job["source"]
    for call, substitute in SUBSTITUTES.items():
        source = source.replace(call, f"{substitute.__name__}(")
    step = define(source)
    step.__globals__.update({substitute.__name__: substitute for substitute in SUBSTITUTES.values()})

    class Step(torch.nn.Module):
        def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
            return step(*tensors)

    torch.set_num_threads(job["threads"])
    options = {"aot_inductor.output_path": str(library), "cpp.min_chunk_size": PARALLEL_ELEMENTS // job["threads"]}
    examples = tuple(
        torch.empty_strided(shape, strides, dtype=getattr(torch, dtype)).zero_()
        for dtype, shape, strides in job["tensors"]
    )
    with torch.no_grad():
        module = torch.export.export(Step(), examples).module()
        aot_compile(module, examples, options=OPTIONS | options)
    for other_operators in library.parent.glob("*.wrapper.json"):  # which the library calls through torch's dispatcher
        other_operators.rename(library.with_suffix(".json"))


def main() -> None:
    job = json.loads(sys.stdin.readline())
    folder = Path(job["folder"])
    os.nice(max(0, NICENESS - os.nice(0)))

    def end_with_parent() -> None:
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    # Compilers take at most half of the cores, and about a gigabyte each. Equal jobs wait for the same lock.
    slot = int(folder.name, 16) % max(1, min((os.cpu_count() or 1) // 2, MAX_COMPILERS))
    with folder.with_name(f"{slot}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if folder.exists():
            return
        unfinished = folder.with_name(f"{slot}.unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder.with_name("inductor"))
        build(job, unfinished / LIBRARY)
        unfinished.replace(folder)


if __name__ == "__main__":
    main()
