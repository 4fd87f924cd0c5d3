"""The learner of a live run: it updates each job whose batches have arrived, in lockstep with the other ranks."""

import time
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from learner.checkpoints import Checkpoints, read_latest, warm_start
from learner.context import Trainer, TrainingContext
from learner.group import Group
from learner.prefetcher import JobBatches
from learner.publisher import Publisher
from protocol.devices import choose_device, prepare_process
from protocol.errors import PeerLostError
from protocol.experiment import Experiment
from protocol.formats.checkpoint import Counters
from protocol.messages import Report, WeightsInfo
from protocol.meters import Heartbeat
from protocol.role import RoleContext, seeds
from protocol.transport.channel import Channel
from protocol.transport.client import ReplayClient

# What a rank reports in place of a job's batch size while one of the job's batches is missing.
NOT_READY = -1
# Updates between the checks for divergence of a rank that publishes no weights.
CHECK_EVERY = 1000


class Learner:
    """The learner role: rank `role_context.slot` of `world` data-parallel processes.

    It continues from `checkpoints/latest` if there is one. Rank 0 also publishes weights, saves and logs. All ranks end
    together, when the run's budget is spent or one of them closes.
    """

    def __init__(self, experiment: Experiment, role_context: RoleContext, world: int = 1) -> None:
        settings = experiment.run.learner
        folder = role_context.folder
        self._run = experiment.run
        self._role_context = role_context
        self._rank = role_context.slot
        self._ended = False
        self._idle = False  # the last step made no update
        prepare_process(settings.threads)
        device = choose_device(settings.device, "learner.device")

        latest = read_latest(folder)
        saved = latest.counters if latest else Counters(WeightsInfo())
        # Joining the group waits for all ranks, so each has read the checkpoint before rank 0 can replace it.
        self._group = None
        if world > 1:
            launch, start = role_context.incarnation
            self._group = Group(folder.logs / f"learners-{launch}-{start}.store", self._rank, world, device)

        self._networks = self._initial_networks(experiment, saved.updates, resuming=latest is not None).to(device)
        if self._group:
            self._group.broadcast(list(self._networks.state_dict().values()))
        self._jobs = experiment.jobs(self._networks)
        checkpoints = Checkpoints(folder, settings, self._networks, self._jobs)
        self._context = context = TrainingContext(settings, device, self._group)
        context.updates = saved.updates
        context.env_steps = saved.env_steps
        context.weights_version = saved.weights.version
        context.progress = self._run.stop.progress(*self._budget_used())
        if latest:
            checkpoints.restore(latest)

        channel = Channel(role_context.connect())
        self._replay = ReplayClient(channel)
        self._trainer = Trainer(self._jobs, context, self._replay)
        report = Report("learner", self._rank, device=str(device), threads=torch.get_num_threads())
        self._heartbeat = Heartbeat(channel, report, brief=self._rank != 0)
        self._publisher = None
        if self._rank == 0:
            if latest:
                folder.log(f"Restored update {context.updates:,} from checkpoints/latest: weights, optimizer, counters")
            else:
                checkpoints.save(saved)
            where = f"{device} in {world} processes" if self._group else device
            precision = "bfloat16 and float32" if context.mixed else "float32"
            folder.log(f"Learning on {where}, in {precision}")
            self._publisher = Publisher(
                settings, role_context, self._networks, checkpoints, self._trainer, channel, saved
            )
        self._batches = JobBatches(self._jobs, settings.prefetch, context, channel, role_context, world)

    def _initial_networks(self, experiment: Experiment, updates: int, resuming: bool) -> nn.ModuleDict:
        """Seed torch for this rank and build the networks. In a new run, rank 0 also applies `learner.init_from`."""
        rank_seeds = seeds(self._run.seed, "learner", updates).generate_state(self._rank + 1)
        torch.manual_seed(int(rank_seeds[self._rank]))
        networks = experiment.networks()
        source = self._run.learner.init_from
        if source and self._rank == 0 and not resuming:
            copied, fresh = warm_start(networks, Path(source))
            line = f"Took from {source}: {', '.join(copied)}. Fresh: {', '.join(fresh) or 'nothing'}"
            self._role_context.folder.log(line)
        return networks

    def step(self, wait: float) -> bool:
        """Make one update of each job that has its batches on every rank. Returns False once the run has ended."""
        # Messages are handled only when batches run out: one round then serves several updates, from a warm cache.
        # A rank that has its batches, and idles for another rank's, must handle them too.
        if self._idle or len(self._batches.ready_jobs) < len(self._jobs):
            self._exchange_messages(wait)
        ready = self._agree_with_ranks(ending=self._run.stop.spent(*self._budget_used()) >= 1)
        if self._ended:
            return False
        self._idle = not ready
        for job_name, rows_by_rank in ready.items():
            self._update(job_name, rows_by_rank)
        if self._publisher:
            self._publisher.poll()
        return True

    def _budget_used(self) -> tuple[float, int, int]:
        """Seconds, environment steps and updates so far."""
        return self._role_context.seconds, self._context.env_steps, self._context.updates

    def _exchange_messages(self, wait: float) -> None:
        """Send writes and the heartbeat, and receive batches. If no job is ready, wait up to `wait` seconds."""
        self._trainer.write_back.send()
        self._heartbeat.beat(self._context.info)
        self._receive()
        if self._publisher:
            self._publisher.log.write_if_due(self._heartbeat.server)
        if not self._batches.ready_jobs:
            began = time.monotonic()
            self._batches.wait(wait)
            self._heartbeat.waited += time.monotonic() - began
            self._receive()

    def _receive(self) -> None:
        self._replay.poll()
        self._batches.refill()

    def _agree_with_ranks(self, ending: bool) -> dict[str, tuple[float, ...]]:
        """Return the jobs that are ready on all ranks, each with the rows that every rank holds for it.

        The same all-gather ends the run if any rank is `ending`, and gives every rank the schedule progress of rank 0.
        """
        progress = self._run.stop.progress(*self._budget_used())
        ready_here = self._batches.ready_jobs
        own = [ending, progress, *(ready_here.get(name, NOT_READY) for name in self._jobs)]
        by_rank = self._group.gather(own) if self._group else [own]
        ending_by_rank, progress_by_rank, *rows_by_job = zip(*by_rank, strict=True)
        self._ended = any(ending_by_rank)
        self._context.progress = progress_by_rank[0]
        return {name: rows for name, rows in zip(self._jobs, rows_by_job, strict=True) if NOT_READY not in rows}

    def _update(self, job_name: str, rows_by_rank: tuple[float, ...]) -> None:
        context = self._context
        batches = self._batches.pop(job_name)
        context.env_steps = max(context.env_steps, self._batches.env_steps(job_name))
        if self._publisher and any(batch.sweep_end for batch in batches.values()):
            self._publisher.sweep_ended = True
        if min(rows_by_rank) == 0:  # the last batch of a sweep had fewer items than there are ranks
            return
        context.batch_fraction = rows_by_rank[self._rank] / sum(rows_by_rank)
        self._trainer.update(job_name, batches)
        self._heartbeat.work += 1
        if not self._publisher:
            self._trainer.metrics.clear()  # only rank 0 logs
            if context.updates % CHECK_EVERY == 0:
                context.check_finite({})

    def close(self) -> None:
        """Tell the other ranks to end, save a checkpoint, and send the last writes to replay."""
        if not self._ended:
            with suppress(PeerLostError):  # this rank's weights are intact, and must still be saved
                self._agree_with_ranks(ending=True)
        if self._publisher:
            self._publisher.close(self._heartbeat.server)
        self._trainer.write_back.flush()
        with suppress(TimeoutError):  # the weights are saved, and a run must be able to end without its server
            self._replay.flush(patience=1.0)
        self._replay.channel.close()
        self._batches.close()
