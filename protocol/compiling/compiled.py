"""Decides when a function is worth its fast form, and keeps that form only while it agrees with eager torch."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import Literal

import torch
from torch import Tensor

from protocol.compiling.programs import CudaGraph, Library, Program
from protocol.compiling.recording import Function, Recording, Tensors, record
from protocol.interfaces.clock import Clock
from protocol.process.lifecycle import PROGRESS, building
from protocol.settings import Settings

WARM_UP_CALLS = 10  # optimizers make their state in the first, and a shape that is this rare is left alone
MAX_SHAPES = 16  # of a function's inputs. Further ones stay eager
LEAST_GAIN_SECONDS = 0.5
FIRST_CHECKS = 3  # in a row, which finds a function that takes turns between two things
ATTEMPTS = 3  # at one check. Rounding can tip an argmax or a ReLU, but hardly on this many batches in a row
MAX_CALLS_BETWEEN_CHECKS = 20_001
# Of a result's norm, or that of a weight's change. Compiled code rounds to bfloat16 less often than eager torch.
TOLERANCE = {"float32": 0.01, "bfloat16": 0.25}


@dataclass(frozen=True)
class Compiler:
    """How a role treats its functions. `mode` is `learner.compile`.

    A `repeatable` run waits for each fast form, and decides by counting alone, so it always switches at the same call.
    """

    mode: Literal["auto"] | bool
    repeatable: bool
    log: Callable[[str], None]
    may_end_early: bool = False  # at a score, so that the budget says little of how much is left
    building: set[Program] = field(default_factory=set)  # the programs that are being compiled now

    @staticmethod
    def of(run: Settings, repeatable: bool, log: Callable[[str], None]) -> "Compiler":
        return Compiler(run.learner.compile, repeatable, log, math.isfinite(run.stop.score))


class Compiled:
    """Stands in for `function`, which may change the weights and buffers that it closes over, but only in place.

    It starts eager. `clock` tells how much of the run is left, and `name` is for the log.
    """

    def __init__(self, name: str, function: Function, compiler: Compiler, clock: Clock) -> None:
        self._new_plan = partial(_Plan, name, function, compiler, clock)
        self._function = function
        self._plans: dict[tuple[object, ...], Iterator[Function]] = {}

    def __call__(self, inputs: Tensors) -> Tensors:
        shapes = tuple((name, tensor.shape, tensor.dtype) for name, tensor in inputs.items())
        if shapes not in self._plans:
            if len(self._plans) >= MAX_SHAPES:
                return self._function(inputs)
            self._plans[shapes] = iter(self._new_plan())
        return next(self._plans[shapes])(inputs)


class _DiffersError(Exception):
    """The fast form cannot stand in for the function."""


class _Plan:
    """Yields the way to make each call with inputs of one shape."""

    _recording: Recording
    _inputs: Sequence[Tensor]  # of the recorded call
    _program: Program

    def __init__(self, name: str, function: Function, compiler: Compiler, clock: Clock) -> None:
        self._name = name
        self._function = function
        self._compiler = compiler
        self._clock = clock
        self._changed = False  # the function no longer does what was recorded
        self._difference = ""  # that the latest check found

    def __iter__(self) -> Iterator[Function]:
        began = self._clock.progress
        yield from repeat(self._function, WARM_UP_CALLS) if self._compiler.mode else repeat(self._function)
        yield self._record
        try:
            yield from self._fast_form(began)
        except Exception as error:  # a compiler may raise anything, and eager torch still works
            cause = str(error).strip().partition("\n")[0]
            self._compiler.log(f"{self._name} stays eager: {cause}")
        yield from repeat(self._function)

    def _fast_form(self, began: float) -> Iterator[Function]:
        on_cuda = self._inputs[0].is_cuda
        self._program = program = (CudaGraph if on_cuda else Library)(self._recording, self._inputs)
        calls = WARM_UP_CALLS + 1
        free = program.cached and not self._compiler.repeatable
        cost = LEAST_GAIN_SECONDS if free else program.seconds_to_build
        while PROGRESS.stopping or (self._compiler.mode == "auto" and self._gain(calls, began) < cost):
            calls += 1
            yield self._function
        if self._recording.fault:
            raise _DiffersError(self._recording.fault)
        with building():
            program.start()
        if not (on_cuda or program.cached):
            self._compiler.log(f"Compiling {self._name}, which later runs will find ready")
        self._compiler.building.add(program)
        try:
            while not program.ready():
                if self._compiler.repeatable and not PROGRESS.stopping:
                    with building():
                        time.sleep(0.05)
                else:
                    yield from repeat(self._function, WARM_UP_CALLS)
        finally:
            self._compiler.building.remove(program)
        for _ in range(FIRST_CHECKS):
            yield from self._check()
        self._compiler.log(f"{self._name} now runs {'as a CUDA graph' if on_cuda else 'compiled'}")
        between_checks = 100
        while True:
            yield from repeat(self._run, between_checks)
            yield from self._check()
            between_checks = min(4 * between_checks, MAX_CALLS_BETWEEN_CHECKS)

    def _gain(self, calls: int, began: float) -> float:
        """The seconds that the fast form would save in the rest of the run, if calls keep their pace."""
        progress = self._clock.progress
        if progress <= began:
            return 0.0
        calls_left = calls * (1 - progress) / (progress - began)
        if self._compiler.may_end_early:
            calls_left = min(calls_left, calls)
        return calls_left * self._program.seconds_saved

    def _check(self) -> Generator[Function, None, None]:
        for _ in range(ATTEMPTS):
            yield self._both_ways
            if self._changed:
                raise _DiffersError("it depends on a Python value that changes, which must be a column or a schedule")
            if not self._difference:
                return
        raise _DiffersError(self._difference)

    def _record(self, inputs: Tensors) -> Tensors:
        self._inputs = [tensor.contiguous() for tensor in inputs.values()]
        try:
            outputs, self._recording = record(self._function, inputs)
        except Exception as error:  # if recording is not the cause, the function raises again
            self._recording = Recording("", [], [], 0, 0, f"recording it raised {error!r}")
            return self._function(inputs)
        return outputs

    def _run(self, inputs: Tensors) -> Tensors:
        outputs = self._program([tensor.contiguous() for tensor in inputs.values()])
        return dict(zip(self._recording.outputs, outputs, strict=True))

    def _both_ways(self, inputs: Tensors) -> Tensors:
        """Try the fast form and undo its effects. Then call the function, whose results count, and compare."""
        captured, device = self._recording.captured, self._inputs[0].device
        before = [tensor.clone() for tensor in captured]
        self._difference = ""
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            try:
                fast = self._run(inputs)
            except Exception as error:
                self._difference = f"its fast form raised {error!r}"
        after_fast = [tensor.clone() for tensor in captured]
        for tensor, original in zip(captured, before, strict=True):
            if not torch.equal(tensor, original):
                tensor.copy_(original)
        outputs, again = record(self._function, inputs)
        if not again.repeats(self._recording):
            self._changed = True
        elif not self._difference:
            tolerance = TOLERANCE["bfloat16" if "bfloat16" in again.source else "float32"]
            results = [(repr(name), fast[name], output, torch.zeros_like(output)) for name, output in outputs.items()]
            results += zip(repeat("a weight or a buffer"), after_fast, captured, before, strict=False)
            for name, ours, eager, start in results:
                if not _agree(ours, eager, start, tolerance):
                    self._difference = f"its fast form gives another value for {name}"
        return outputs


def _agree(fast: Tensor, eager: Tensor, start: Tensor, tolerance: float) -> bool:
    """Whether two tensors have moved alike from `start`, but for the rounding of their own values."""
    if torch.equal(fast, eager):
        return True
    fast, eager = fast.double(), eager.double()
    rounding = 4 * torch.finfo(torch.float32).eps * eager.norm()
    return bool((fast - eager).norm() <= tolerance * (eager - start.double()).norm() + rounding)
