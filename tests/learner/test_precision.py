"""What differs on a GPU, shown with the CPU's bfloat16, the meta device, and copies that end only when awaited."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import Stage, small_algorithm
from torch.utils._python_dispatch import TorchDispatchMode

from learner.context import TrainingContext
from learner.fit import run_epoch
from learner.prefetcher import WriteBack
from protocol.algorithm import Add, Outcome, Read, Write
from protocol.messages import Sample
from protocol.settings import LearnerSettings
from protocol.tables import Chunks, Field, TableSpec
from protocol.transport.client import read_batch
from repertory.networks.samplers import BetaBox, PowerSpherical

CPU = torch.device("cpu")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.fixture
def replay(tmp_path):
    """A client of one table, `t`, that holds four zeros."""
    table = TableSpec(100, order="sweep", fields={"n": Field("float32")})
    staged = Stage(tmp_path, SimpleNamespace(tables=lambda: {"t": table}))
    staged.client.add("t", Chunks({"n": np.zeros(4, np.float32)}))
    yield staged.client
    staged.server.close()


def whole(replay):
    replay.flush()
    return read_batch(replay.channel.call(Sample("t", 100, 0)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_written_columns_and_added_rows_are_stored_as_the_job_gave_them(replay, dtype):
    write_back, values = WriteBack(replay, CPU), torch.tensor([1, 2, 3, 4.5], dtype=dtype)
    write_back.add(Write("t", whole(replay).ids, columns={"n": values}))
    write_back.add(Add("t", {"n": values[:1]}))
    values.zero_()  # as a job does that keeps a buffer
    write_back.send()
    assert sorted(whole(replay).data["n"].tolist()) == [1, 1, 2, 3, 4.5]


class SlowCopy:
    """A CUDA event. Waiting for one also ends those before it."""

    def __init__(self, stream):
        self.stream, self.done = stream, False
        stream.append(self)

    def query(self):
        return self.done

    def synchronize(self):
        for event in self.stream[: self.stream.index(self) + 1]:
            event.done = True


class Counting:
    def __init__(self):
        self.reads = {"t": Read("t", 2, ["n"])}

    def step(self, batches, context):
        return Outcome({}, [Write("t", batches["t"].ids, columns={"n": batches["t"].data["n"] + 1})])


def test_fit_sends_the_writes_that_are_still_being_copied_when_a_pass_ends(replay, monkeypatch):
    events = []
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(record_event=lambda: SlowCopy(events)))
    monkeypatch.setattr("learner.fit.WriteBack", lambda client, _: WriteBack(client, torch.device("cuda")))
    run_epoch({"count": Counting()}, replay, TrainingContext(LearnerSettings(), CPU), 0, 1)
    assert whole(replay).data["n"].tolist() == [1, 1, 1, 1]


@needs_gpu
def test_fit_sends_every_write_on_a_gpu(replay):
    run_epoch({"count": Counting()}, replay, TrainingContext(LearnerSettings(), torch.device("cuda")), 0, 1)
    assert whole(replay).data["n"].tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu, id="on_a_gpu")])
def test_an_lstm_reaches_the_same_state_in_a_mixed_precision_learner_as_in_an_actor(device):
    """With no hidden layer, the core is all that could round."""
    algorithm = small_algorithm({"algorithm.hidden": [], "algorithm.lstm": 8}, "impala-cartpole")
    network = algorithm.networks()["network"].to(device)
    inputs = [torch.randn(3, 50, 1, 4), torch.zeros(3, 50, dtype=torch.bool), torch.randn(3, 16)]
    inputs = [tensor.to(device) for tensor in inputs]
    with torch.autocast(device, torch.bfloat16):
        _, learners = network(*inputs)
    assert learners.equal(network(*inputs)[1])


class BetaKernels(TorchDispatchMode):
    """Notes the precision in which torch's two kernels are called. The meta device has neither."""

    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "dirichlet" in operator.name():
            self.dtypes.append(args[0].dtype)
            return torch.empty_like(args[0])
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", [BetaBox, PowerSpherical])
@pytest.mark.parametrize(("device", "dtype"), [("meta", torch.float64), ("cpu", torch.float32)])
def test_a_beta_samples_gradient_is_taken_in_float64_off_the_cpu(kind, device, dtype):
    with BetaKernels() as kernels:
        sample = kind(torch.ones(2, 1, 4, device=device, requires_grad=True), 1e4).sample()
        sample.sum().backward()
    assert (kernels.dtypes, sample.dtype) == ([dtype, dtype], torch.float32)


@needs_gpu
def test_a_concentrated_beta_sample_carries_the_gradient_of_its_mean_on_a_gpu():
    torch.manual_seed(0)
    outputs = torch.zeros(100_000, 2, device="cuda", requires_grad=True)
    BetaBox(outputs, 1e4).sample().sum().backward()
    assert (outputs.grad[:, 0] - 1).abs().mean().item() < 0.02
