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
SECONDS_PER_CALL = 9e-5  # of a fast form, beside its arithmetic
JOINED_BUILD_FACTOR = 2  # how much longer the fast form of several calls takes to build than that of one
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


@dataclass(frozen=True)
class Separately:
    """A function's work as several `calls`, each of which has a fast form of its own."""

    function: Function
    calls: int


class Compiled:
    """Stands in for `function`, which may change the weights and buffers that it closes over, but only in place.

    It starts eager, or works `separately`. `clock` tells how much of the run is left, and `name` is for the log.
    """

    def __init__(
        self, name: str, function: Function, compiler: Compiler, clock: Clock, separately: Separately | None = None
    ) -> None:
        self._new_plan = partial(_Plan, name, function, compiler, clock, separately)
        self._function = separately.function if separately else function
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

    def __init__(
        self, name: str, function: Function, compiler: Compiler, clock: Clock, separately: Separately | None
    ) -> None:
        self._name = name
        self._function = function
        self._meanwhile = separately.function if separately else function
        self._joined_calls = separately.calls if separately else 1
        self._compiler = compiler
        self._clock = clock
        self._began = clock.progress
        self._calls = 0  # made so far, counted until the fast form is begun
        self._changed = False  # the function no longer does what was recorded
        self._difference = ""  # that the latest check found

    def __iter__(self) -> Iterator[Function]:
        kind = CudaGraph if self._clock.device.type == "cuda" else Library
        yield from self._while(lambda: not self._compiler.mode or self._calls < WARM_UP_CALLS)
        if self._joined_calls > 1:  # it saves only the calls themselves, and takes longer to build than each
            saved, cost = (self._joined_calls - 1) * SECONDS_PER_CALL, JOINED_BUILD_FACTOR * kind.seconds_to_build
            yield from self._while(lambda: self._calls_left() * saved < cost)
        yield self._record
        self._calls += 1
        try:
            yield from self._fast_form(kind(self._recording, self._inputs))
        except Exception as error:  # a compiler may raise anything, and eager torch still works
            cause = str(error).strip().partition("\n")[0]
            self._compiler.log(f"{self._name} stays {'eager' if self._joined_calls == 1 else 'apart'}: {cause}")
        yield from repeat(self._meanwhile)

    def _while(self, condition: Callable[[], bool]) -> Iterator[Function]:
        while condition():
            self._calls += 1
            yield self._meanwhile

    def _fast_form(self, program: Program) -> Iterator[Function]:
        self._program = program
        on_cuda = isinstance(program, CudaGraph)
        free = program.cached and not self._compiler.repeatable
        cost = LEAST_GAIN_SECONDS if free else program.seconds_to_build
        optional = self._compiler.mode == "auto"
        yield from self._while(
            lambda: PROGRESS.stopping or (optional and self._calls_left() * program.seconds_saved < cost)
        )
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
                    yield from repeat(self._meanwhile, WARM_UP_CALLS)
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

    def _calls_left(self) -> float:
        """In the rest of the run, if calls keep their pace."""
        progress = self._clock.progress
        if progress <= self._began:
            return 0.0
        left = self._calls * (1 - progress) / (progress - self._began)
        return min(left, self._calls) if self._compiler.may_end_early else left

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
