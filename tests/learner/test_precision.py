"""The learner's GPU paths, tested without one: by the CPU's bfloat16, the meta device, and fake CUDA events."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import Stage, small_algorithm
from torch.utils._python_dispatch import TorchDispatchMode

from learner.fit import train_epoch
from learner.update import Trainer, TrainingContext
from learner.write_back import WriteBack
from protocol.interfaces.job import Add, Outcome, Read, Write
from protocol.messages import Sample
from protocol.settings import LearnerSettings
from protocol.tables import Chunks, Field, TableSpec
from protocol.transport.client import read_batch
from repertory.networks.distributions import BetaBox, PowerSpherical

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


def read_table(replay):
    """Sample all of table `t`, after the writes to it have arrived."""
    replay.flush()
    return read_batch(replay.channel.call(Sample("t", 100, 0)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_written_columns_and_added_rows_are_stored_as_the_job_gave_them(replay, dtype):
    write_back = WriteBack(replay, CPU)
    values = torch.tensor([1, 2, 3, 4.5], dtype=dtype)
    write_back.add(Write("t", read_table(replay).ids, columns={"n": values}))
    write_back.add(Add("t", {"n": values[:1]}))
    values.zero_()  # like a job that reuses its buffer
    write_back.send()
    assert sorted(read_table(replay).data["n"].tolist()) == [1, 1, 2, 3, 4.5]


class SlowCopy:
    """A fake CUDA event that completes only when it, or a later event of its stream, is waited for."""

    def __init__(self, stream):
        self.stream = stream
        self.done = False
        stream.append(self)

    def query(self):
        return self.done

    def synchronize(self):
        for event in self.stream[: self.stream.index(self) + 1]:
            event.done = True


class Counting:
    """A job that adds 1 to the column `n` of each item that it reads."""

    def __init__(self):
        self.reads = {"t": Read("t", 2, ["n"])}
        self.state = {}

    def step(self, batches, context):
        return Outcome({}, [Write("t", batches["t"].ids, columns={"n": batches["t"].data["n"] + 1})])


def test_fit_sends_the_writes_that_are_still_being_copied_when_a_pass_ends(replay, monkeypatch):
    events = []
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(record_event=lambda: SlowCopy(events)))
    trainer = Trainer({"count": Counting()}, TrainingContext(LearnerSettings(), CPU), replay)
    trainer.write_back = WriteBack(replay, torch.device("cuda"))
    list(train_epoch(trainer, replay, 0, 1))
    assert read_table(replay).data["n"].tolist() == [1, 1, 1, 1]


@needs_gpu
def test_fit_sends_every_write_on_a_gpu(replay):
    context = TrainingContext(LearnerSettings(), torch.device("cuda"))
    list(train_epoch(Trainer({"count": Counting()}, context, replay), replay, 0, 1))
    assert read_table(replay).data["n"].tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu, id="on_a_gpu")])
def test_an_lstm_reaches_the_same_state_in_a_mixed_precision_learner_as_in_an_actor(device):
    """The network has no hidden layer, so only the LSTM could be rounded to bfloat16."""
    algorithm = small_algorithm({"algorithm.hidden": [], "algorithm.lstm": 8}, "impala-cartpole")
    network = algorithm.networks()["network"].to(device)
    inputs = [torch.randn(3, 50, 1, 4), torch.zeros(3, 50, dtype=torch.bool), torch.randn(3, 16)]
    inputs = [tensor.to(device) for tensor in inputs]
    with torch.autocast(device, torch.bfloat16):
        _, learner_state = network(*inputs)
    assert learner_state.equal(network(*inputs)[1])


class BetaKernels(TorchDispatchMode):
    """Records the dtype given to torch's Dirichlet sample and gradient kernels, which the meta device lacks."""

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
