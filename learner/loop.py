"""The training loop: step each job that has its batches, on every learner at once."""

import time
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from learner.checkpoints import Checkpoints, read_latest, warm_start
from learner.context import TrainingContext
from learner.group import Group
from learner.prefetcher import Prefetcher, WriteBack
from learner.publisher import Publisher
from protocol.devices import choose_device, prepare_process
from protocol.errors import PeerLostError
from protocol.experiment import Experiment
from protocol.formats.checkpoint import Counters
from protocol.messages import Report, Share, WeightsInfo
from protocol.meters import Heartbeat
from protocol.role import RoleContext, seeds
from protocol.transport.channel import Channel
from protocol.transport.client import ReplayClient
from protocol.transport.wire import MAX_OUTSTANDING

NOT_READY = -1
# Requests that are parked must leave room on their channel for those that are answered at once.
MAX_PARKED = MAX_OUTSTANDING // 2
CHECK_EVERY = 1000  # updates, for a rank that publishes nothing


class Learner:
    """Rank `seat.slot` of `world`. It ends when the run's budget is spent, or when another rank closes."""

    def __init__(self, experiment: Experiment, role_context: RoleContext, world: int = 1) -> None:
        self._run, self._role_context = experiment.run, role_context
        settings, folder, first = self._run.learner, role_context.folder, role_context.slot == 0
        prepare_process(settings.threads)
        device = choose_device(settings.device, "learner.device")
        latest = read_latest(folder)
        saved = latest.counters if latest else Counters(WeightsInfo())
        # Joining waits for all ranks, so each has read the checkpoint before the first can replace it.
        incarnation = "-".join(map(str, role_context.incarnation))
        self._group = (
            Group(folder.logs / f"learners-{incarnation}.store", role_context.slot, world, device)
            if world > 1
            else None
        )
        self._ended = self._idle = False

        torch.manual_seed(
            int(seeds(self._run.seed, "learner", saved.updates).generate_state(role_context.slot + 1)[-1])
        )
        self._networks = self._start(experiment.networks(), warm=first and not latest).to(device)
        if self._group:
            self._group.broadcast(list(self._networks.state_dict().values()))
        self._jobs = experiment.jobs(self._networks)
        checkpoints = Checkpoints(folder, settings, self._networks, self._jobs)
        self._context = context = TrainingContext(settings, device, self._group)
        context.updates, context.env_steps = saved.updates, saved.env_steps
        context.weights_version = saved.weights.version
        context.progress = self._run.stop.progress(*self._used())
        if latest:
            checkpoints.restore(latest)

        self._replay = ReplayClient(Channel(role_context.connect()))
        channel = self._replay.channel
        report = Report("learner", role_context.slot, device=str(device), threads=torch.get_num_threads())
        self._heartbeat = Heartbeat(channel, report, brief=not first)
        self._write_back = WriteBack(self._replay, device)
        self._publisher = None
        if first:
            if latest:
                folder.log(f"Restored step {context.updates:,} from checkpoints/latest: weights, optimizer, counters")
            else:
                checkpoints.save(saved)
            where = f"{device} in {world} processes" if self._group else device
            folder.log(f"Learning on {where}, in {'bfloat16 and float32' if context.mixed else 'float32'}")
            self._publisher = Publisher(settings, role_context, self._networks, checkpoints, context, channel, saved)
        self._more_channels: list[Channel] = []
        self._channel_of: dict[Prefetcher, Channel] = {}
        self._feeds = self._open_feeds(incarnation, world)

    def _open_feeds(self, incarnation: str, world: int) -> dict[str, dict[str, Prefetcher]]:
        """Each keeps at least one request out, so many reads are spread over several channels."""
        reads = sum(len(job.reads) for job in self._jobs.values())
        depth = min(self._run.learner.prefetch, max(1, MAX_PARKED // reads))
        feeds: dict[str, dict[str, Prefetcher]] = {name: {} for name in self._jobs}
        for name, job in self._jobs.items():
            for place, (key, read) in enumerate(job.reads.items()):
                if len(self._channel_of) == MAX_PARKED * (1 + len(self._more_channels)):
                    self._more_channels.append(Channel(self._role_context.connect()))
                channel = self._more_channels[-1] if self._more_channels else self._replay.channel
                share = (
                    Share(f"{incarnation}/{name}/{place}", 0, self._role_context.slot, world) if self._group else None
                )
                feed = feeds[name][key] = Prefetcher(channel, read, depth, self._context, share)
                self._channel_of[feed] = channel
        return feeds

    def _start(self, networks: nn.ModuleDict, warm: bool) -> nn.ModuleDict:
        if warm and (source := self._run.learner.init_from):
            taken, fresh = warm_start(networks, Path(source))
            self._role_context.folder.log(
                f"Took from {source}: {', '.join(taken)}. Fresh: {', '.join(fresh) or 'nothing'}"
            )
        return networks

    def step(self, wait: float) -> bool:
        # Several updates share one round of messages, which then runs from a warm cache.
        if self._idle or NOT_READY in self._sizes():
            self._exchange(wait)
        sizes = self._agree(ending=self._run.stop.spent(*self._used()) >= 1)
        if self._ended:
            return False
        ready = [name for name, by_rank in sizes.items() if NOT_READY not in by_rank]
        self._idle = not ready  # it may have a batch, and wait for another rank's
        for name in ready:
            self._train(name, sizes[name])
        if self._publisher:
            self._publisher.poll()
        return True

    def _used(self) -> tuple[float, int, int]:
        return self._role_context.seconds, self._context.env_steps, self._context.updates

    def _sizes(self) -> list[int]:
        """Of each job's next batches."""
        return [
            sum(feed.batches[0].rows for feed in feeds.values())
            if all(feed.batches for feed in feeds.values())
            else NOT_READY
            for feeds in self._feeds.values()
        ]

    def _agree(self, ending: bool) -> dict[str, tuple[float, ...]]:
        """Each job's sizes on all ranks. Any rank may end the run, and all take the first's progress."""
        own = [ending, self._run.stop.progress(*self._used()), *self._sizes()]
        endings, progress, *sizes = zip(*(self._group.gather(own) if self._group else [own]), strict=True)
        self._ended, self._context.progress = any(endings), progress[0]
        return dict(zip(self._jobs, sizes, strict=True))

    def _exchange(self, wait: float) -> None:
        self._write_back.send()
        self._heartbeat.beat(self._context.info)
        self._refill()
        if self._publisher:
            self._publisher.log.write_if_due(self._heartbeat.server)
        if max(self._sizes()) == NOT_READY:
            began = time.monotonic()
            next(channel for feed, channel in self._channel_of.items() if not feed.batches).poll(wait)
            self._heartbeat.waited += time.monotonic() - began
            self._refill()

    def _refill(self) -> None:
        self._replay.poll()
        for channel in self._more_channels:
            channel.poll()
        for feeds in self._feeds.values():
            for feed in feeds.values():
                feed.refill()

    def _train(self, name: str, sizes: tuple[float, ...]) -> None:
        feeds = self._feeds[name]
        batches = {key: feed.batches.popleft() for key, feed in feeds.items()}
        self._context.env_steps = max([self._context.env_steps, *(feed.env_steps for feed in feeds.values())])
        if self._publisher:
            self._publisher.swept |= any(batch.sweep_end for batch in batches.values())
        if not min(sizes):  # the end of a pass, with fewer items than ranks
            return
        self._context.share = sizes[self._role_context.slot] / sum(sizes)
        outcome = self._context.run(self._jobs[name], batches)
        for write in outcome.writes:
            self._write_back.add(write)
        if self._publisher:
            self._publisher.log.metrics.add(outcome.metrics)
        elif self._context.updates % CHECK_EVERY == 0:
            self._context.check_finite({})
        self._heartbeat.work += 1

    def close(self) -> None:
        if not self._ended:
            with suppress(PeerLostError):  # its own weights are whole, and must still be saved
                self._agree(ending=True)
        if self._publisher:
            self._publisher.close(self._heartbeat.server)
        self._write_back.flush()
        with suppress(TimeoutError):  # the weights are saved, and a run must be able to end without its server
            self._replay.flush(patience=1.0)
        for channel in (self._replay.channel, *self._more_channels):
            channel.close()
