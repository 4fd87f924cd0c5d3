"""The learner of a live run: it updates each job whose batches have arrived, in lockstep with the other ranks."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from learner.checkpoints import Checkpoints, broadcast_checkpoint, read_latest, warm_start, warm_start_jobs
from learner.group import Collectives, Group
from learner.job_modules import job_modules, jobs_on_device
from learner.lag import LagBound
from learner.prefetcher import Prefetcher, prefetch_depth
from learner.publisher import EvaluationMarks, Publisher
from learner.threads import ThreadTuner
from learner.update import Trainer, TrainingContext
from learner.vitals import Vitals
from protocol.compiling.compiled import Compiler
from protocol.devices import choose_device, prepare_process
from protocol.errors import PeerLostError
from protocol.formats.checkpoint import Checkpoint, Counters, Tensors, prefixed
from protocol.interfaces.experiment import Experiment
from protocol.messages import Report, WeightsInfo
from protocol.process.meters import Heartbeat
from protocol.process.role import RoleContext, seeds
from protocol.settings import StopSettings
from protocol.tables import Batch
from protocol.transport.access import Meeting
from protocol.transport.channel import Channel
from protocol.transport.client import ReplayClient

# What a rank reports in place of a job's batch size while one of the job's batches is missing.
NOT_READY = -1
# Updates between the checks for divergence of a rank that publishes no weights.
CHECK_EVERY = 1000


class Learner:
    """The learner role: rank `role_context.slot` of `world` data-parallel processes.

    It continues from `checkpoints/latest` if there is one. Only rank 0 uses the run folder: it sends that checkpoint to
    the others, publishes weights, saves and logs. All ranks end together, when the run's budget is spent or one of them
    closes. They meet through `group`, by default a `Group`, for which ranks on several hosts need a `meeting`.
    """

    def __init__(
        self,
        experiment: Experiment,
        role_context: RoleContext,
        world: int = 1,
        group: Collectives | None = None,
        meeting: Meeting | None = None,
    ) -> None:
        settings = experiment.run.learner
        folder = role_context.folder
        self._run = experiment.run
        self._role_context = role_context
        self._rank = role_context.slot
        # Called with a job's name and batches before each update, by whoever wants to look at them.
        self.on_update: Callable[[str, Mapping[str, Batch[Tensor]]], None] | None = None
        self._ended = False
        self._idle = False  # the last step made no update
        prepare_process(settings.first_threads)
        device = choose_device(settings.device, "learner.device")

        self._group = group
        if world > 1 and group is None:
            launch, start = role_context.incarnation
            self._group = Group(meeting or folder.logs / f"learners-{launch}-{start}.store", self._rank, world, device)
        latest = read_latest(folder) if self._rank == 0 else None
        if self._group:
            latest = broadcast_checkpoint(self._group, latest)
        saved = latest.counters if latest else Counters(WeightsInfo())

        self._build_jobs(experiment, device, saved.updates, resuming=latest is not None)
        # An all-reduce cannot be recorded.
        compiler = None if self._group else Compiler.of(self._run, role_context.repeatable, folder.log)
        self._compiler = compiler
        self._tuner = None
        if settings.threads == "auto" and device.type == "cpu" and not role_context.repeatable:
            self._tuner = ThreadTuner(world, time.monotonic())
        self._context = context = TrainingContext(settings, device, self._group, experiment.mixed_precision, compiler)
        if self._group:  # hosts may differ in their hardware, and an optimizer's step can depend on the precision
            context.mixed = all(mixed for (mixed,) in self._group.gather([context.mixed]))
        self._checkpoints = checkpoints = Checkpoints(folder, self._run, self._networks, self._jobs, context)
        context.updates = saved.updates
        context.env_steps = saved.env_steps
        context.weights_version = saved.weights.version
        if latest:
            checkpoints.restore(latest)
        self._schedule = ScheduleClock(self._run.stop, context.trained_seconds)
        context.holds_learning_rate = not self._run.stop.has_budget
        context.progress = self._schedule.progress(*self._budget_used())

        channel = Channel(role_context.connect())
        self._replay = ReplayClient(channel)
        self._trainer = Trainer(self._jobs, context, self._replay)
        report = Report("learner", self._rank, device=str(device), threads=torch.get_num_threads())
        self._heartbeat = Heartbeat(channel, report, brief=self._rank != 0)
        reads = {name: job.reads for name, job in self._jobs.items()}
        self._lag_bound = None
        if bounded := experiment.lag_bound_job(self._jobs):
            self._lag_bound = LagBound(bounded, self._jobs[bounded], experiment.max_lags(), channel, world, self._rank)
            reads[bounded] = self._lag_bound.reads
        self._publisher = None
        self._marks = None
        if self._rank == 0 and self._run.evaluation.every and self._run.evaluation.episodes:
            self._marks = EvaluationMarks(self._run.evaluation.every, role_context, self._networks, context)
        if self._rank == 0:
            if latest:
                folder.log(f"Restored update {context.updates:,} from checkpoints/latest: weights, optimizer, counters")
            else:
                checkpoints.save(saved)
            where = f"{device} in {world} processes" if self._group else device
            precision = "bfloat16 and float32" if context.mixed else "float32"
            folder.log(f"Learning on {where}, in {precision}")
            self._vitals = Vitals(experiment, self._networks, self._jobs, folder.log)
            self._publisher = Publisher(
                self._run,
                role_context,
                self._networks,
                checkpoints,
                self._trainer,
                self._vitals,
                channel,
                saved,
                self._lag_bound,
            )
        depth = prefetch_depth(experiment.tables(), lag_is_bounded=bool(bounded))
        self._batches = Prefetcher(reads, depth, context, channel, role_context, world)

    def _build_jobs(self, experiment: Experiment, device: torch.device, updates: int, resuming: bool) -> None:
        """Build the networks and jobs, with rank 0's weights on all ranks. A new run applies `learner.init_from`."""
        rank_seeds = seeds(self._run.seed, "learner", updates).generate_state(self._rank + 1)
        torch.manual_seed(int(rank_seeds[self._rank]))
        source = self._run.learner.init_from if self._rank == 0 and not resuming else ""
        self._networks = experiment.networks()
        if source:
            self._log_warm_start(source, *warm_start(self._networks, Path(source)))
        self._broadcast(self._networks.to(device))  # before the jobs are built, as they may copy these weights
        self._jobs = jobs_on_device(experiment, self._networks, device)
        if source:
            self._log_warm_start(source, *warm_start_jobs(self._jobs, Checkpoint.read(Path(source)).state))
        for module in job_modules(self._jobs).values():
            self._broadcast(module)

    def _log_warm_start(self, source: str, copied: list[str], fresh: list[str]) -> None:
        layers = {f"Took from {source}": copied, "Fresh": fresh}
        if parts := [f"{label}: {', '.join(names)}" for label, names in layers.items() if names]:
            self._role_context.folder.log(". ".join(parts))

    def _broadcast(self, module: nn.Module) -> None:
        if self._group:
            self._group.broadcast(list(module.state_dict().values()))

    @property
    def updates(self) -> int:
        return self._context.updates

    def state(self) -> Tensors:
        """Everything that a checkpoint would hold of the networks and jobs, by name."""
        return prefixed("networks/", self._networks.state_dict()) | self._checkpoints.job_state()

    def step(self, wait: float) -> bool:
        """Make one update of each job that has its batches on every rank. Returns False once the run has ended."""
        # Messages are handled only when batches run out: one round then serves several updates, from a warm cache.
        # A rank that has its batches, and idles for another rank's, must handle them too.
        if self._idle or len(self._batches.ready_jobs) < len(self._jobs):
            self._exchange_messages(wait)
        # Only rank 0 judges the budget, as another host's clock may be off.
        ready = self._agree_with_ranks(ending=self._rank == 0 and self._run.stop.ends(*self._budget_used()))
        if self._ended:
            return False
        self._idle = not ready
        for job_name, rows_by_rank in ready.items():
            self._update(job_name, rows_by_rank)
        if self._lag_bound and self._lag_bound.job_name not in ready:
            self._lag_bound.recover_lost_slices()
        if self._publisher:
            self._publisher.poll()
        return True

    def _budget_used(self) -> tuple[float, int, int]:
        """Seconds, environment steps and updates so far."""
        return self._role_context.seconds, self._context.env_steps, self._context.updates

    def _exchange_messages(self, wait: float) -> None:
        """Send writes and the heartbeat, and receive batches. If no job is ready, wait up to `wait` seconds."""
        self._trainer.write_back.send()
        self._tune_threads()
        self._heartbeat.beat(self._context.info)
        self._receive()
        if self._publisher:
            self._publisher.log.write_if_due(self._heartbeat.server)
        if not self._batches.ready_jobs:
            began = time.monotonic()
            self._batches.wait(wait)
            self._heartbeat.waited += time.monotonic() - began
            self._receive()

    def _tune_threads(self) -> None:
        heartbeat, tuner = self._heartbeat, self._tuner
        if tuner:
            compiling = bool(self._compiler and self._compiler.building)
            tuner.tune(time.monotonic(), heartbeat.work, heartbeat.waited, compiling)
            if tuner.threads != heartbeat.report.threads:
                heartbeat.report.threads = tuner.threads
                torch.set_num_threads(tuner.threads)

    def _receive(self) -> None:
        self._replay.poll()
        self._batches.refill()

    def _agree_with_ranks(self, ending: bool) -> dict[str, tuple[float, ...]]:
        """Return the jobs that are ready on all ranks, each with the rows that every rank holds for it.

        The same all-gather ends the run if any rank is `ending`, and gives every rank the schedule progress of rank 0.
        """
        progress = self._schedule.progress(*self._budget_used())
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
        if self._lag_bound and job_name == self._lag_bound.job_name:
            batches = self._lag_bound.collect(batches, context.job_steps[job_name], self._group, self._trainer.metrics)
        env_steps = max(context.env_steps, self._batches.env_steps(job_name))
        if self._marks:
            self._marks.advance(env_steps)
        context.env_steps = env_steps
        if self._publisher and any(batch.sweep_end for batch in batches.values()):
            self._publisher.sweep_ended = True
        if not batches or min(rows_by_rank) == 0:  # the last batch of a sweep may have fewer items than there are ranks
            return
        if self._publisher:
            self._vitals.keep(job_name, batches)
        if self.on_update:
            self.on_update(job_name, batches)
        self._schedule.start(self._role_context.seconds)
        context.batch_fraction = rows_by_rank[self._rank] / sum(rows_by_rank)
        self._trainer.update(job_name, batches)
        if self._run.stop.minutes:  # otherwise no wall time enters a checkpoint, and a serial run's repeats exactly
            context.trained_seconds = self._schedule.trained_seconds(self._role_context.seconds)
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
        if self._marks:
            self._marks.close()
        if self._publisher:
            self._publisher.close(self._heartbeat.server)
        self._trainer.write_back.flush()
        with suppress(TimeoutError):  # the weights are saved, and a run must be able to end without its server
            self._replay.flush(patience=1.0)
        self._replay.channel.close()
        self._batches.close()


class ScheduleClock:
    """Gives the schedules' progress. Under `stop.minutes`, the time before each launch's first update does not count.

    `trained_seconds` is the time that has counted in earlier launches.
    """

    def __init__(self, stop: StopSettings, trained_seconds: float) -> None:
        self._stop = stop
        self._earlier_seconds = trained_seconds
        self._first_update_at: float | None = None

    def start(self, seconds: float) -> None:
        """Note an update at `seconds` on the run's clock. Only the first call has an effect."""
        if self._first_update_at is None:
            self._first_update_at = seconds

    def trained_seconds(self, seconds: float) -> float:
        """The time that has counted, when the run's clock shows `seconds`."""
        if self._first_update_at is None:
            return self._earlier_seconds
        return self._earlier_seconds + seconds - self._first_update_at

    def progress(self, seconds: float, env_steps: int, updates: int) -> float:
        """The position from 0 to 1, by the limit that is nearest."""
        progress = self._stop.progress(0, env_steps, updates)
        trained = self.trained_seconds(seconds)
        if self._stop.minutes and trained > 0:
            remaining = max(0.0, 60 * self._stop.minutes - seconds)
            progress = max(progress, trained / (trained + remaining))
        return progress
