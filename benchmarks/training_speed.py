"""Repertory's side of the training comparisons: real runs, with the peers' networks, batches and replay ratios."""

import itertools
import statistics
import time

import psutil
from commands import scratch_training
from timing import rate, report

import repertory
from learner.context import TrainingContext
from protocol.devices import choose_device, prepare_process
from protocol.formats.checkpoint import Checkpoint
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings

ENDLESS = "evaluation.episodes=0 stop.steps=0 stop.score=inf learner.log_seconds=0.25"
IMPALA = "algorithm.layer_norm=false algorithm.unroll_length=32 learner.batch_size=16"
DQN = (
    "algorithm.n_step=1 algorithm.dueling=false algorithm.prioritized=false algorithm.muon=0 "
    "learner.batch_size=128 learner.learning_rate=1e-4 replay.samples_per_insert=8 replay.min_size=1000 "
    "algorithm.layer_norm=false actors.environments=32 learner.log_seconds=2"
)


def rate_of(count, seconds):
    before, began = count(), time.monotonic()
    time.sleep(seconds)
    return (count() - before) / (time.monotonic() - began)


def bare_update(run, replay):
    """A function that takes one update with the run's settings and weights, on batches sampled in advance."""
    experiment = build_experiment(read_settings(run / "config.toml"))
    settings = experiment.run.learner
    prepare_process(settings.threads)
    networks, device = experiment.networks(), choose_device(settings.device, "learner.device")
    networks.load_state_dict(Checkpoint.read(run / "checkpoints/latest").networks)
    (job,), context = experiment.jobs(networks.to(device)).values(), TrainingContext(settings, device)
    ((name, read),) = job.reads.items()
    drawn = (replay.sample(read.table, read.count, windows=read.windows, fields=read.fields) for _ in range(20))
    batches = itertools.cycle([{name: context.to_device(batch)} for batch in drawn])
    return lambda: context.run(job, next(batches)) and read.count


def impala():
    began = time.monotonic()
    with scratch_training("impala-cartpole", f"{ENDLESS} {IMPALA}") as (run, _):
        seconds = time.monotonic() - began
        with repertory.connect(run / "connection.json") as replay:
            time.sleep(2)
            return {"impala": rate_of(lambda: replay.status()["env_steps"], 8), "first update": seconds}


def dqn():
    """Steps per second of a DQN run and of its bare update. They take turns, and the run is suspended in between."""
    with (
        scratch_training("rainbow-minatar", f"{ENDLESS} {DQN}") as (run, supervisor),
        repertory.connect(run / "connection.json") as replay,
    ):
        process = psutil.Process(supervisor.pid)
        bare, family, pairs = bare_update(run, replay), [process, *process.children(recursive=True)], []
        for _ in range(4):
            together = rate_of(lambda: replay.status()["tables"]["steps"]["sampled"], 2)
            try:
                for member in family:
                    member.suspend()
                pairs.append((together, rate(bare, 1)))
            finally:
                for member in family:
                    member.resume()
    together, alone = (statistics.fmean(samples) / 8 for samples in zip(*pairs, strict=True))
    return {"dqn": together, "bare dqn": alone}


report(impala() | dqn())
