"""The two fast forms of a recording. Each takes the function's inputs, in order, and returns new output tensors."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from protocol.compiling import inductor
from protocol.compiling.recording import Recording, define

# Checks run the function eagerly while a graph holds as much memory again.
MAX_GPU_MEMORY_SHARE = 0.4
SECONDS_SAVED_PER_OPERATOR = 6e-6  # about what eager torch spends on dispatching one
SECONDS_LOST_PER_MULTIPLICATION = 1e-11  # in a convolution, which can be a tenth slower compiled


class Program(Protocol):
    seconds_to_build: float  # about how long `start` will take to make it ready
    seconds_saved: float  # in each call, by estimate
    cached: bool  # it was built before, and is ready at once

    def start(self) -> None:
        """Begin to build it. This and `ready` raise if that fails."""

    def ready(self) -> bool: ...

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]: ...


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "repertory", "compiled")


class Library:
    """Machine code for this CPU. Another process compiles it, and it is kept for later runs."""

    seconds_to_build = 20.0

    def __init__(self, recording: Recording, inputs: Sequence[Tensor]) -> None:
        self._captured = recording.captured
        lost = recording.convolved * SECONDS_LOST_PER_MULTIPLICATION
        self.seconds_saved = recording.operators * SECONDS_SAVED_PER_OPERATOR - lost
        tensors = [
            (str(tensor.dtype).removeprefix("torch."), tensor.shape, tensor.stride())
            for tensor in (*inputs, *recording.captured)
        ]
        # Code for all of the machine's cores also runs on any smaller number of threads.
        threads = max(os.cpu_count() or 1, torch.get_num_threads())
        self._job = {"source": recording.source, "tensors": tensors, "threads": threads}
        made_by = [torch.__version__, dict(torch.cpu.get_capabilities()), Path(inductor.__file__).read_text()]
        self._folder = cache_folder() / hashlib.sha256(json.dumps([self._job, made_by]).encode()).hexdigest()[:32]
        self.cached = self._folder.exists()
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self._folder.exists():
            return
        if not shutil.which(compiler := os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")):
            raise OSError(f"there is no C++ compiler `{compiler}`, which would make a small network twice as fast")
        self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts as long as the process
        self._process = subprocess.Popen(
            [sys.executable, "-m", inductor.__name__],
            cwd=Path(inductor.__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=self._errors,
            process_group=0,  # not a session of its own, which Linux would give a full share whatever its niceness
        )
        assert self._process.stdin
        self._end = weakref.finalize(self, self._process.communicate)  # which closes its input, and so ends it
        self._process.stdin.write(json.dumps(self._job | {"folder": str(self._folder)}).encode() + b"\n")
        self._process.stdin.flush()

    def ready(self) -> bool:
        if self._process:
            if self._process.poll() is None:
                return False
            self._end()
            with self._errors as errors:
                errors.seek(0)
                if self._process.returncode:
                    cause = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                    raise RuntimeError(f"torch's compiler failed: {cause or self._process.returncode}")
        # `torch._inductor.aoti_load_package` does no more than this, after seconds of importing the compiler.
        load: Any = torch._C._aoti.AOTIModelContainerRunnerCpu
        try:
            self._runner = load(str(self._folder / inductor.LIBRARY), 1)
        except RuntimeError:  # it is damaged, and the next run compiles it anew
            shutil.rmtree(self._folder, ignore_errors=True)
            raise
        return True

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs: list[Tensor] = self._runner.run([*inputs, *self._captured])
        return outputs


class CudaGraph:
    """The recording's kernels, which one launch replays on fixed buffers."""

    seconds_to_build = 0.5
    cached = False

    def __init__(self, recording: Recording, inputs: Sequence[Tensor]) -> None:
        self._recording = recording
        self.seconds_saved = recording.operators * SECONDS_SAVED_PER_OPERATOR
        self._inputs = [tensor.clone() for tensor in inputs]

    def start(self) -> None:
        device, captured, step = self._inputs[0].device, self._recording.captured, define(self._recording.source)
        memory = torch.cuda.get_device_properties(device).total_memory
        if torch.cuda.max_memory_allocated(device) > MAX_GPU_MEMORY_SHARE * memory:
            raise MemoryError("a graph would need too much of the GPU's memory")
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
        with torch.cuda.device(device), torch.no_grad(), torch.autocast("cuda", enabled=False):
            # cuBLAS and cuDNN set themselves up for a stream at first use, which cannot be captured.
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream), torch.random.fork_rng([device]):
                step(*self._inputs, *(tensor.clone() for tensor in captured))
            torch.cuda.synchronize()
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._outputs = step(*self._inputs, *captured)

    def ready(self) -> bool:
        return True

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        for buffer, tensor in zip(self._inputs, inputs, strict=True):
            buffer.copy_(tensor)
        self._graph.replay()
        return [output.clone() for output in self._outputs]  # the next replay overwrites them
