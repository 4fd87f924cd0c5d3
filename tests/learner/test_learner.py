"""One learner, stepped by hand or in a serial run: restarts, checkpoints, the log and the optimizer step."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import metrics, train_small, turns
from torch import nn

import repertory
from actors.actor import Actor
from learner.loop import Learner
from learner.update import DivergedError, TrainingContext
from protocol.formats.checkpoint import Checkpoint
from protocol.messages import GetWeights, WeightsPart
from protocol.settings import LearnerSettings, Schedule, StopSettings
from repertory import InputError

IMAGES = {"env.id": "games:Noise-v0", "env.kwargs": {"shape": [6, 6, 3]}, "env.history": 2}
RAINBOW = {
    "algorithm.double": True,
    "algorithm.prioritized": True,
    "algorithm.categorical": True,
    "algorithm.noisy": True,
    "algorithm.muon": 1,
}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def trained(staged, updates):
    """A new learner that has been stepped, beside an actor, until the run has made `updates` updates."""
    learner = Learner(staged.experiment, staged.role_context())
    actor = Actor(staged.experiment, staged.role_context())
    while learner._context.updates < updates:
        turns(1, actor, learner)
    return learner


def batches_for(staged, job, context):
    read = job.reads["steps"]
    return {"steps": context.to_device(staged.sample(read.count, read.windows, read.fields))}


def test_a_restored_learner_makes_the_same_next_update(stage):
    staged = stage(IMAGES | {"algorithm.muon": 1, "algorithm.target_period": 7, "stop.updates": 100})
    first = trained(staged, 25)
    first.close()
    second = Learner(staged.experiment, staged.role_context())
    assert (second._context.updates, second._context.progress) == (25, 0.25)
    first._agree_with_ranks(ending=False)
    batches = batches_for(staged, first._jobs["q"], first._context)
    for learner in (first, second):
        learner._context.run(learner._jobs["q"], batches)
    torch.testing.assert_close(second._networks.state_dict(), first._networks.state_dict(), rtol=0, atol=0)


def test_a_restarted_learner_never_publishes_untrained_weights(stage):
    staged = stage({"learner.checkpoint_seconds": 1e6})
    trained(staged, 25)  # and dies without closing
    before = staged.status().weights_version
    Learner(staged.experiment, staged.role_context())
    info = staged.client.channel.call(GetWeights()).body(WeightsPart).info
    assert (info.updates, info.version) == (10, before + 1)


def test_a_learner_below_min_size_says_what_it_waits_for_and_gives_a_restarted_server_its_weights(stage):
    staged = stage()
    learner = Learner(staged.experiment, staged.role_context())
    turns(3, learner)
    assert "Waiting for minimum buffer size ... 0/100" in staged.folder.learner_log.read_text()
    assert staged.status().weights_version == 1
    staged.server.close()
    staged.open()
    assert staged.status().weights_version == 0
    learner._heartbeat._due = 0
    turns(3, learner)
    assert staged.status().weights_version > 1


def test_a_progress_line_gives_the_update_the_env_steps_and_the_returns_first(tmp_path):
    train_small(tmp_path, {"env.id": "games:Probe-v0", "evaluation.episodes": 0})
    row = metrics(tmp_path, "learner")[-1]
    (line,) = re.findall(r"update 60 \|.*", (tmp_path / "learner.log").read_text())
    parts = line.split(" | ")
    assert parts[1:5] == [
        f"env steps {row['env_steps']:,}",
        f"return {row['mean_return']:.3g}",
        f"max return {row['best_return']:.3g}",
        f"loss {row['loss']:.3g}",
    ]
    assert row["step"] == 60
    assert "checkpoints" not in line


def test_a_starved_job_does_not_block_the_others(stage):
    staged = stage({"algorithm.name": "plugins:Starved"})
    trained(staged, 20)
    tables = staged.status().tables
    assert tables["empty"].sampled == 0 < tables["steps"].sampled


def test_a_nan_loss_is_never_published_or_saved_and_its_update_is_named(tmp_path):
    changes = {
        "algorithm.name": "plugins:Diverging",
        "algorithm.prioritized": True,
        "learner.checkpoint_seconds": 1e-9,
    }
    with pytest.raises(DivergedError):
        train_small(tmp_path, changes)
    assert "not finite at update 30" in (tmp_path / "learner.log").read_text()
    assert Checkpoint.read(tmp_path / "checkpoints/latest").counters.updates == 29
    assert max(row["step"] for row in metrics(tmp_path, "evaluation")) < 30


def test_every_kth_checkpoint_is_kept_up_to_the_limit(stage):
    staged = stage({"learner.checkpoint_seconds": 1e-9, "learner.keep_every": 4, "learner.keep": 3})
    trained(staged, 22)
    assert staged.folder.kept_steps() == [0, 12, 16, 20]


def test_latest_stays_whole_if_a_write_is_cut_off(stage, monkeypatch):
    staged = stage()
    learner = trained(staged, 15)

    def die(descriptor):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("os.fsync", die)
        learner.close()
    assert Checkpoint.read(staged.folder.checkpoint("latest")).counters.updates == 10


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(path.read_bytes()[:-9] + b"\xff" * 9),
        lambda path: path.write_bytes(path.read_bytes().replace(b'"repertory_format":"2"', b'"repertory_format":"9"')),
        lambda path: torch.save({}, path),
        lambda path: path.unlink(),
    ],
    ids=["cut", "changed", "newer", "pickle", "missing"],
)
def test_a_checkpoint_that_cannot_be_read_is_an_error_not_a_fresh_start(stage, damage):
    staged = stage()
    trained(staged, 5).close()
    damage(staged.folder.checkpoint("latest"))
    with pytest.raises(InputError, match="checkpoints/latest"):
        Learner(staged.experiment, staged.role_context())


def test_a_warm_start_takes_the_matching_layers_and_lists_them(tmp_path):
    source = train_small(tmp_path / "a", {"algorithm.hidden": [16, 16]})
    train_small(tmp_path / "b", {"algorithm.hidden": [16, 8]}, init_from=source, seed=1)
    theirs, ours = (
        Checkpoint.read(tmp_path / path).networks for path in ("a/checkpoints/latest", "b/checkpoints/step-0")
    )
    assert torch.equal(ours["q.body.dense1.weight"], theirs["q.body.dense1.weight"])
    listing = ": q.body.dense1, q.body.norm1. Fresh: q.body.dense2, q.body.norm2, q.head"
    assert listing in (tmp_path / "b/learner.log").read_text()


def test_an_update_clips_the_gradient_and_follows_the_learning_rate():
    settings = LearnerSettings(learning_rate=Schedule(start=1, end=0, over=0.5), max_grad_norm=1)
    context = TrainingContext(settings, torch.device("cpu"))
    weight = nn.Parameter(torch.zeros(2))
    context.progress = 0.25
    context.optimize(weight @ torch.tensor([30.0, 40.0]), torch.optim.SGD([weight], lr=99))
    assert weight.tolist() == pytest.approx([-0.3, -0.4])


def test_an_update_takes_subnormal_floats_as_zero_and_leaves_its_callers_arithmetic_alone():
    tiny = torch.tensor(1e-30)
    context = TrainingContext(LearnerSettings(), torch.device("cpu"))
    assert context.run(SimpleNamespace(step=lambda *_: tiny * 1e-10), {}) == 0 < tiny * 1e-10


def test_schedules_follow_the_nearest_limit():
    assert StopSettings(minutes=10, steps=1000).progress(60, 500, 7) == 0.5
    assert StopSettings(minutes=10, steps=1000).progress(450, 500, 7) == 0.75
    assert StopSettings().progress(450, 500_000, 7) == 0.5
    assert StopSettings().spent(450, 5_000_000, 7) == 0


@pytest.mark.parametrize("switches", [{}, RAINBOW], ids=["plain", "rainbow"])
def test_an_update_stays_on_its_device_and_never_reads_from_it(stage, switches):
    """The meta device holds no data, so a synchronising read raises, and so does a tensor left on the CPU."""
    staged = stage(IMAGES | switches)
    trained(staged, 1)
    context = TrainingContext(staged.algorithm.run.learner, torch.device("meta"))
    job = staged.algorithm.jobs(staged.algorithm.networks().to("meta"))["q"]
    for _ in range(2):
        outcome = context.run(job, batches_for(staged, job, context))
    assert outcome.metrics["loss"].is_meta
    assert all(moments["exp_avg"].is_meta for moments in job.state["adam"].state.values())


def test_mixed_precision_keeps_weights_and_values_in_float32(stage):
    staged = stage(IMAGES | {"learner.precision": "bfloat16"})
    learner = trained(staged, 1)
    seen = []
    for module in (learner._networks["q"].body.dense1, learner._networks["q"]):
        module.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    learner._context.run(learner._jobs["q"], batches_for(staged, learner._jobs["q"], learner._context))
    assert seen == [torch.bfloat16, torch.float32]
    assert {parameter.dtype for parameter in learner._networks.parameters()} == {torch.float32}


@needs_gpu
def test_a_serial_run_trains_on_the_gpu_and_loads_on_the_cpu(tmp_path):
    run = train_small(tmp_path, IMAGES | RAINBOW | {"learner.device": "auto", "actors.device": "cuda"})
    assert "Learning on cuda" in (tmp_path / "learner.log").read_text()
    assert np.isfinite(metrics(run, "learner")[-1]["loss"])
    assert repertory.load(run).act(np.zeros((6, 6, 3), np.uint8)) in (0, 1)


@needs_gpu
def test_an_update_on_the_gpu_does_not_synchronise_and_a_restart_restores_it(stage):
    staged = stage(IMAGES | RAINBOW | {"learner.device": "cuda", "learner.publish_every": 1000})
    trained(staged, 5).close()
    learner = trained(staged, 10)
    turns(100, Actor(staged.experiment, staged.role_context(slot=1)))
    learner._exchange_messages(0.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        learner._update("q", (16,))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert learner._context.updates == 11
