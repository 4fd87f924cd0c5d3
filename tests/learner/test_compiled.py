"""An update gives the same result compiled or captured as it does eagerly, or else it stays eager and says why."""

import logging
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from harness import ENVIRONMENT, alive, wait_for
from tiny_runs import tiny_config
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import repertory
from deploy.signals import stop_requests
from learner.update import MOST_STEPS_IN_A_CALL, TrainingContext
from protocol.compiling.compiled import WARM_UP_CALLS, Compiler
from protocol.compiling.programs import Library, cache_folder
from protocol.compiling.recording import define, record
from protocol.formats.checkpoint import Checkpoint
from protocol.settings import LearnerSettings, Schedule
from repertory._launch.plugins import ALGORITHMS
from repertory.extend import Adam, Context, Loss, Muon, Outcome, Update

STEPS = 40
on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


class Interpreted:
    """Stands in for a compiled library: it runs the recording as it is, which takes no time to build."""

    seconds_to_build, seconds_saved, cached = 20.0, 1e-3, False

    def __init__(self, recording, inputs):
        self.source, self.captured = recording.source, recording.captured

    def start(self):
        self.step = define(self.source)

    def ready(self):
        return True

    def __call__(self, inputs):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return self.step(*inputs, *self.captured)


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setattr("protocol.compiling.compiled.Library", Interpreted)


@pytest.fixture
def real_compiler(monkeypatch, tmp_path):
    if not (shutil.which("g++") or os.environ.get("CI")):
        pytest.skip("this needs g++")
    monkeypatch.setenv("CXX", "g++")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


class Regression:
    """A job with noise, a schedule, Muon and Adam."""

    PENALTY = Schedule(start=0, end=2)

    def __init__(self, device="cpu"):
        self.network = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
        hidden, *others = self.network.parameters()
        self.update = Update(self.loss, {"muon": Muon([hidden]), "adam": Adam(others)})

    def loss(self, data, clock):
        errors = self.network(data["x"] + 0.1 * torch.randn_like(data["x"]))[:, 0] - data["x"].sum(1)
        total = errors.square().mean() + clock.at(self.PENALTY) * self.network[0].weight.square().mean()
        return Loss(total, {"penalty": clock.at(self.PENALTY)}, {"errors": errors})

    def step(self, batches, context):
        loss = context.apply(self.update, batches)
        return Outcome({"loss": loss.total, **loss.metrics, **loss.columns})


def trained(kind=Regression, mode=True, device="cpu", steps=STEPS, budget=None, may_end_early=False):
    """The job after some updates on new batches, each update's results, and the lines of the log."""
    torch.manual_seed(0)
    job, lines, results = kind(device), [], []
    settings = LearnerSettings(learning_rate=Schedule(start=0.02, end=0), max_grad_norm=0.5, precision="float32")
    context = TrainingContext(
        settings, torch.device(device), compiler=Compiler(mode, True, lines.append, may_end_early)
    )
    for step in range(steps):
        context.progress = step / (budget or steps - 1)
        results.append(context.run(job, {"x": torch.randn(16, 3, device=device)}).metrics)
    return job, results, lines


def assert_trains_as_eagerly(device):
    """So schedules move, the learning rate falls, and no result is overwritten by a later one."""
    eager, expected, _ = trained(mode=False, device=device)
    job, results, lines = trained(device=device)
    torch.testing.assert_close(results, expected, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(job.network.state_dict(), eager.network.state_dict(), rtol=1e-3, atol=1e-4)
    assert [float(result["penalty"]) for result in results] == pytest.approx([2 * n / 39 for n in range(STEPS)])
    assert len({float(result["loss"]) for result in results}) == STEPS
    return lines


def test_a_serial_run_that_is_told_to_stop_does_not_wait_for_the_compiler(interpreted, monkeypatch):
    monkeypatch.setattr(Interpreted, "ready", lambda self: signal.raise_signal(signal.SIGINT) or False)
    with stop_requests() as requests:
        _, results, lines = trained(steps=WARM_UP_CALLS + 5)
    assert (requests, len(results)) == (["SIGINT"], WARM_UP_CALLS + 5)
    assert lines == ["Compiling Regression.loss, which later runs will find ready"]


@pytest.mark.slow
def test_a_compiled_update_follows_its_schedules_repeats_exactly_and_is_found_again(real_compiler, monkeypatch):
    first = assert_trains_as_eagerly("cpu")
    assert first == ["Compiling Regression.loss, which later runs will find ready", "Regression.loss now runs compiled"]
    monkeypatch.setenv("CXX", "no-compiler")
    (_, once, lines), (_, again, _) = trained(), trained()
    assert lines == ["Regression.loss now runs compiled"]
    torch.testing.assert_close(once, again, rtol=0, atol=0)

    (library,) = cache_folder().glob("*/step.so")
    shutil.copytree(cache_folder(), cache_folder().parents[1] / "damaged/repertory/compiled")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_folder().parents[1] / "damaged"))
    (cache_folder() / library.parent.name / library.name).write_bytes(b"cut short")
    assert "stays eager" in trained()[2][0]
    assert not (cache_folder() / library.parent.name).exists(), "so that the next run compiles it anew"


@on_a_gpu
def test_a_captured_update_follows_its_schedules_on_a_gpu():
    assert assert_trains_as_eagerly("cuda") == ["Regression.loss now runs as a CUDA graph"]


class InParts(Regression):
    def step(self, batches, context):
        loss = context.apply_in_parts(self.update, {"x": batches["x"][:14]}, 4)
        return Outcome({"loss": loss.total, **loss.columns})


@pytest.mark.parametrize(
    ("device", "most"), [("cpu", 1), ("cpu", 3), ("cpu", 32), pytest.param("cuda", 32, marks=on_a_gpu)]
)
def test_several_steps_in_a_call_train_as_they_do_one_by_one_also_on_a_gpu(interpreted, monkeypatch, device, most):
    monkeypatch.setitem(MOST_STEPS_IN_A_CALL, device, most)
    monkeypatch.setattr("protocol.compiling.compiled.SECONDS_PER_CALL", 100)
    job, results, lines = trained(InParts, device=device)
    monkeypatch.setattr(TrainingContext, "apply_in_parts", Context.apply_in_parts)
    eager, expected, _ = trained(InParts, mode=False, device=device)
    joined = {1: "", 3: " for 2 steps a call", 32: " for 4 steps a call"}[most]
    assert lines[-1].startswith(f"Regression.loss{joined} now runs") and "stays" not in str(lines)
    torch.testing.assert_close(results, expected, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(job.network.state_dict(), eager.network.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("budget", "joined"), [(1000, False), (1_000_000, True)])
def test_steps_are_compiled_one_by_one_first_and_joined_only_in_a_run_that_repays_it(interpreted, budget, joined):
    first, *later = (line for line in trained(InParts, budget=budget)[2] if "now runs" in line)
    assert first == "Regression.loss now runs compiled"
    assert ("Regression.loss for 4 steps a call now runs compiled" in later) == joined


def test_more_parts_than_rows_are_refused():
    class TooMany(Regression):
        def step(self, batches, context):
            context.apply_in_parts(self.update, batches, 17)

    with pytest.raises(repertory.InputError, match="16 rows cannot be divided into 17"):
        trained(TooMany)


def test_without_a_compiler_it_stays_eager_and_says_what_one_would_gain(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (line,) = assert_trains_as_eagerly("cpu")
    assert line.startswith("Regression.loss stays eager: there is no C++ compiler") and "as fast" in line


def test_the_compiler_ends_with_the_process_that_started_it(real_compiler):
    script = """
import sys, torch
from protocol.compiling.programs import Library
from protocol.compiling.recording import record
inputs = {"x": torch.ones(2)}
library = Library(record(lambda given: {"y": given["x"] + 1}, inputs)[1], [inputs["x"]])
library.start()
print(flush=True)
sys.stdin.read()
"""
    env = ENVIRONMENT | {name: os.environ[name] for name in ("CXX", "XDG_CACHE_HOME")}
    with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1, env=env) as parent:
        parent.stdout.readline()
        (child,) = psutil.Process(parent.pid).children()
        parent.kill()
    wait_for(lambda: not alive([child]))
    assert not list(cache_folder().glob("*/step.so"))


@pytest.mark.parametrize(("budget", "lines"), [(1000, []), (10**6, ["Regression.loss now runs compiled"])])
def test_auto_compiles_only_where_the_rest_of_the_run_repays_it(interpreted, budget, lines):
    assert [line for line in trained(mode="auto", budget=budget)[2] if "Compiling" not in line] == lines


def test_a_run_that_may_end_at_a_score_does_not_count_on_its_budget(interpreted):
    assert trained(mode="auto", budget=10**6, may_end_early=True)[2] == []


class Unrecordable(Regression):
    def loss(self, data, clock):
        assert not is_in_torch_dispatch_mode()
        return super().loss(data, clock)


class ReadsAnItem(Regression):
    def loss(self, data, clock):
        return super().loss({"x": data["x"] / data["x"].std().item()}, clock)


class ReadsAnArray(Regression):
    def loss(self, data, clock):
        return super().loss({"x": torch.from_numpy(data["x"].numpy() ** 2)}, clock)


class Filters(Regression):
    def loss(self, data, clock):
        return super().loss({"x": data["x"][data["x"][:, 0] > -1]}, clock)


class Counts(Regression):
    """Its count changes the loss far too little for a comparison of results to show."""

    calls = 0

    def step(self, batches, context):
        self.calls += 1
        return super().step(batches, context)

    def loss(self, data, clock):
        return super().loss({"x": data["x"] + 1e-6 * self.calls}, clock)


class Alternates(Counts):
    def loss(self, data, clock):
        return Regression.loss(self, {"x": -data["x"] if self.calls % 2 else data["x"]}, clock)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (Unrecordable, "recording it raised"),
        (ReadsAnItem, "reads a tensor's value back"),
        (ReadsAnArray, "reads a tensor's value back"),
        (Filters, "depends on the values"),
        (Counts, "depends on a Python value that changes"),
        (Alternates, "depends on a Python value that changes"),
    ],
)
def test_a_loss_that_is_no_function_of_tensors_stays_eager(interpreted, kind, cause):
    _, results, lines = trained(kind)
    assert f"{kind.__name__}.loss stays eager" in lines[-1] and cause in lines[-1]
    torch.testing.assert_close(results, trained(kind, mode=False)[1], rtol=0, atol=0)


def spoil_a_weight(program, outputs):
    program.captured[0].add_(0.01)
    return outputs


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (spoil_a_weight, "another value for a weight"),
        (lambda program, outputs: [1.1 * outputs[0], *outputs[1:]], "another value for 'total'"),
        (lambda program, outputs: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_fast_form_that_is_wrong_leaves_no_trace(monkeypatch, spoil, cause):
    class Wrong(Interpreted):
        def __call__(self, inputs):
            return spoil(self, super().__call__(inputs))

    monkeypatch.setattr("protocol.compiling.compiled.Library", Wrong)
    _, results, lines = trained()
    assert "stays eager" in lines[-1] and cause in lines[-1]
    torch.testing.assert_close(results, trained(mode=False)[1], rtol=0, atol=0)


def test_a_loss_that_changes_later_is_noticed(interpreted):
    class Changes(Counts):
        def loss(self, data, clock):
            return Regression.loss(self, {"x": data["x"] * (1 if self.calls < 50 else 2)}, clock)

    *_, switched, given_up = trained(Changes, steps=150)[2]
    assert "now runs compiled" in switched and "depends on a Python value" in given_up


def run_of(name, folder, monkeypatch, **settings):
    config = tiny_config(name, folder, monkeypatch) | {"stop.updates": 2 * (WARM_UP_CALLS + 8)}
    if name == "impala":  # several tasks stay eager
        config |= {"env": {"id": "CartPole-v1"}}
    run = repertory.train(config, settings=settings, out=folder / "run", serial=True)
    return Checkpoint.read(run.path / "checkpoints/latest"), (run.path / "learner.log").read_text()


@pytest.mark.parametrize("name", ALGORITHMS)
def test_no_built_in_update_reads_to_the_host_and_its_recording_gives_the_same_weights(
    name, interpreted, tmp_path, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "actors")
    eager, _ = run_of(name, tmp_path / "eager", monkeypatch, learner={"compile": False, "device": "cpu"})
    fast, log = run_of(name, tmp_path / "fast", monkeypatch, learner={"compile": True, "device": "cpu"})
    assert "loss now runs compiled" in log
    assert "stays eager" not in log + caplog.text
    torch.testing.assert_close((fast.networks, fast.state), (eager.networks, eager.state), rtol=1e-4, atol=1e-6)


@on_a_gpu
@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_built_in_update_is_captured_on_a_gpu(name, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "actors")
    _, log = run_of(name, tmp_path, monkeypatch, learner={"compile": True, "device": "cuda"}, actors={"device": "cuda"})
    assert "loss now runs as a CUDA graph" in log
    assert "stays eager" not in log + caplog.text


def test_auto_expects_no_gain_where_convolutions_take_the_time():
    def saved(side):
        network, images = nn.Conv2d(16, 32, 3), torch.zeros(32, 16, side, side)
        _, recording = record(lambda given: {"features": network(given["images"])}, {"images": images})
        assert recording.convolved == 32 * 32 * (side - 2) ** 2 * 16 * 3 * 3
        return Library(recording, [images]).seconds_saved

    assert saved(3) > 0 > saved(20)
