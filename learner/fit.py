"""The learner of `repertory fit`: epochs over stored replay, with no actors.

Every table is opened as a sweep, which gives each item once in a pass. In an epoch, each job makes one pass.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from learner.checkpoints import Checkpoints, copy_matching, warm_start_jobs
from learner.job_modules import jobs_on_device
from learner.log import describe_metrics
from learner.update import Trainer, TrainingContext
from protocol.compiling.compiled import Compiler
from protocol.devices import choose_device, prepare_process
from protocol.errors import RunError
from protocol.formats.checkpoint import Checkpoint, Counters, Tensors
from protocol.formats.metrics import prefix_collisions
from protocol.interfaces.experiment import Experiment
from protocol.interfaces.job import Job
from protocol.messages import Report, Sample, Sampled, ServerStatus, Status, WeightsInfo
from protocol.process.meters import Heartbeat
from protocol.process.role import RoleContext, seeds
from protocol.tables import Batch
from protocol.transport.channel import Channel
from protocol.transport.client import ReplayClient, read_batch


@dataclass
class Fit:
    """What a `Fitter` is to do, and how far it has come."""

    start: Checkpoint  # the weights to start from. Optimizers start fresh
    epochs: int
    epochs_done: int = 0


class Fitter:
    """The learner role of a fit. It saves and logs after each epoch, and when it is stopped within one."""

    def __init__(self, experiment: Experiment, role_context: RoleContext, fit: Fit) -> None:
        settings = experiment.run.learner
        self._fit = fit
        self._role_context = role_context
        prepare_process(settings.first_threads)
        torch.manual_seed(int(seeds(experiment.run.seed, "learner").generate_state(1)[0]))
        self._networks = experiment.networks()
        self._copy_networks(fit.start.networks, experiment.multitask)
        device = choose_device(settings.device, "learner.device")
        compiler = Compiler.of(experiment.run, role_context.repeatable, role_context.folder.log)
        self._context = TrainingContext(settings, device, None, experiment.mixed_precision, compiler)
        jobs = jobs_on_device(experiment, self._networks, device)
        warm_start_jobs(jobs, fit.start.state)
        self._checkpoints = Checkpoints(role_context.folder, experiment.run, self._networks, jobs, self._context)
        self._saved = Counters(WeightsInfo())
        self._checkpoints.save(self._saved)

        self._replay = ReplayClient(Channel(role_context.connect()))
        self._trainer = Trainer(jobs, self._context, self._replay)
        report = Report("learner", device=str(device), threads=torch.get_num_threads())
        self._heartbeat = Heartbeat(self._replay.channel, report)
        stored = self._replay.channel.call(Status(brief=True)).body(ServerStatus)
        self._env_steps = stored.env_steps
        for name, table in stored.tables.items():
            if table.size:
                _skip_to_next_pass(self._replay, name)
        self._epoch = train_epoch(self._trainer, self._replay, 0, fit.epochs)

    def _copy_networks(self, weights: Tensors, multitask: bool) -> None:
        """Give each network all its saved weights, or none if its architecture differs."""
        # With many tasks a tensor is named TASK.NETWORK.LAYER. Tasks share layers, so a network is one part for all.
        position = 1 if multitask else 0
        ours = self._networks.state_dict()
        network_of = {name: name.split(".")[position] for name in (*ours, *weights)}
        copied = copy_matching(self._networks, weights, network_of)
        for network in dict.fromkeys(network_of[name] for name in ours):
            start = "starts from the weights of latest" if network in copied else "is another network, and starts fresh"
            self._role_context.folder.log(f"{network}: {start}")

    def step(self, wait: float) -> bool:
        """Make one update, or end the epoch. Returns False after the last epoch."""
        if next(self._epoch, None) is not None:
            self._heartbeat.work += 1
            self._heartbeat.beat(self._context.info)
            return True
        if not self._context.updates:
            raise RunError("the run's replay holds too little for one update, as that of an on-policy run does")
        self._save()
        fit = self._fit
        fit.epochs_done += 1
        self._epoch = train_epoch(self._trainer, self._replay, fit.epochs_done, fit.epochs)
        return fit.epochs_done < fit.epochs

    def _save(self) -> None:
        folder = self._role_context.folder
        epoch = self._fit.epochs_done + 1
        updates = self._context.updates
        self._context.check_finite(self._networks.state_dict())
        self._saved = Counters(WeightsInfo(0, updates, self._env_steps), updates, self._env_steps, saves=epoch)
        self._checkpoints.save(self._saved)
        means = self._trainer.metrics.take()
        seconds = self._role_context.seconds
        position = {"step": updates, "env_steps": self._env_steps, "seconds": seconds, "epoch": epoch}
        folder.record("learner", prefix_collisions(means, position, "algorithm/") | position)
        folder.log(" | ".join([f"epoch {epoch}/{self._fit.epochs}", f"update {updates:,}", *describe_metrics(means)]))

    def close(self) -> None:
        self._trainer.write_back.flush()
        self._replay.flush()
        if self._context.updates > self._saved.updates:
            self._save()
        self._replay.channel.close()


def _skip_to_next_pass(replay: ReplayClient, table: str) -> None:
    """Discard the rest of a sweep's current pass, which the run that filled the table may have left half done."""
    while not replay.channel.call(Sample(table, 2**20, fields=[])).body(Sampled).sweep_end:
        pass


def train_epoch(trainer: Trainer, replay: ReplayClient, epoch: int, epochs: int) -> Iterator[str]:
    """Train each job for one pass, unless a table of its is empty. Yields the job's name after each update.

    `epoch` counts from 0, and schedules span all `epochs`.
    """
    for name, job in trainer.jobs.items():
        tables = replay.channel.call(Status(brief=True)).body(ServerStatus).tables
        if not all(tables[read.table].size for read in job.reads.values()):
            continue
        for batches, fraction_done in _one_pass(job, replay, trainer.context):
            trainer.context.progress = (epoch + fraction_done) / epochs
            trainer.update(name, batches)
            trainer.write_back.send()
            yield name
        # The next job may read what this one wrote.
        trainer.write_back.flush()
        replay.flush()


def _one_pass(
    job: Job, replay: ReplayClient, context: TrainingContext
) -> Iterator[tuple[dict[str, Batch[Tensor]], float]]:
    """Yield each update's batches, and the fraction of the pass done so far. The pass is that of the first read."""
    first_read = next(iter(job.reads))
    rows_done = 0
    while True:
        batches = {}
        for name, read in job.reads.items():
            reply = replay.channel.call(replace(read, passive=False).request())
            batches[name] = context.to_device(read_batch(reply))
        first = batches[first_read]
        fraction_done = min(1.0, rows_done / first.table_size)
        rows_done += first.rows
        yield batches, fraction_done
        if first.sweep_end:
            return
