"""`repertory fit`: a new run that trains on an old run's stored replay, with no actors."""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from deploy.fit_control import fit_control
from deploy.monitor import Monitor
from deploy.placement import Placement
from deploy.shards import open_server
from learner.checkpoints import Checkpoints, copy_matching, warm_start_jobs
from learner.context import DivergedError, Trainer, TrainingContext
from learner.fit import run_epoch, skip_to_next_pass
from learner.job_modules import jobs_on_device
from learner.log import describe_metrics
from protocol.devices import choose_device, prepare_process
from protocol.errors import InputError, RunError
from protocol.experiment import Experiment
from protocol.formats.checkpoint import Checkpoint, Counters, Tensors
from protocol.formats.metrics import prefix_collisions
from protocol.formats.run_folder import STATUS_FORMAT, RunFolder, RunStatus
from protocol.messages import ServerStatus, Status, WeightsInfo
from protocol.role import seeds
from protocol.transport.channel import Channel
from protocol.transport.client import ReplayClient
from protocol.transport.link import DirectLink
from repertory._launch.build import record_spaces
from repertory._launch.changes import changed_settings, overwritten, rebuild
from repertory._launch.launch import check_runnable, check_unused, claim
from repertory._launch.provenance import record_provenance
from repertory._launch.resume import read_trained
from repertory._launch.stored_replay import check_replay, mend
from repertory._launch.stored_run import open_run
from repertory._launch.trust import record_launched
from repertory._trackers.launch import tracking
from repertory._views.history import write_scores
from replay_server.shards.joining import join_shards


def fit(run: Path, epochs: int, out: Path, changes: Mapping[str, Any]) -> None:
    """Train for `epochs` passes over a copy of the replay of `run`, as the new run `out`. `run` is left unchanged."""
    source = RunFolder.open(run)
    out = out.expanduser()
    with ExitStack() as trackers, ExitStack() as stack:
        with ExitStack() as copying:
            copying.callback(os.close, source.lock())
            check_unused(out)
            latest = read_trained(source, source.saved_status())
            old, experiment = rebuild(open_run(run), {"learner.init_from": "", **changes}, latest)
            _check_changes(old, experiment)
            check_runnable(experiment, out, Placement(serial=True))
            if not any(source.replay.glob("**/tables/*/*.segment")):
                raise InputError(f"{run} has no stored replay to learn from")
            poisoned = check_replay(source, experiment.tables())
            start = _reusable_weights(latest, old, experiment)
            folder, lock = claim(out)
            stack.callback(os.close, lock)
            shutil.copytree(source.replay, folder.replay)
        status = RunStatus(STATUS_FORMAT, "training")
        folder.write_status(status)
        record_spaces(folder, experiment)
        folder.write_config(experiment.run)
        record_provenance(folder)
        record_launched(experiment.run)
        trackers.enter_context(tracking(experiment.run, folder))
        try:
            stop_request = stack.enter_context(fit_control(folder, status))
            for line in chain(mend(folder, poisoned), _learn(experiment, folder, status, epochs, start, stop_request)):
                folder.log(line)
                print(line, flush=True)
            status.state = "finished" if status.progress == 1 else "stopped"
            status.reason = f"{epochs} epochs are done" if status.progress == 1 else f"on request ({stop_request()})"
        except (DivergedError, RunError) as error:
            status.state = "failed"
            status.reason = str(error)
            raise RunError(str(error)) from None
        except KeyboardInterrupt:
            status.state = "stopped"
            status.reason = "on request (SIGINT), with the last whole epoch saved"
        finally:
            folder.write_status(status, durable=True)
        write_scores(folder)


def _check_changes(old: Experiment, new: Experiment) -> None:
    """Refuse a changed setting that would have no effect on `fit`."""
    if new.run.learner.init_from:
        raise InputError("learner.init_from has no effect on fit, which starts from the run's own latest")
    shape_targets = {f"algorithm.{name}" for algorithm in new.algorithms.values() for name in algorithm.recorded_by}
    for key in changed_settings(old.run, new.run):
        if key in shape_targets:
            raise InputError(f"{key} has no effect on fit, as replay holds finished targets. Change it on resume")


def _reusable_weights(latest: Checkpoint | None, old: Experiment, new: Experiment) -> Checkpoint:
    """The old run's `latest`, without the tensors that would undo a changed setting.

    A network that lacks some of its tensors starts fresh, and so takes the new setting.
    """
    if latest is None:
        return Checkpoint(Counters(WeightsInfo()), {})
    weights = latest.networks
    outdated = {name for names in overwritten(old.run, new, weights).values() for name in names}
    reusable = {name: tensor for name, tensor in weights.items() if name not in outdated}
    return Checkpoint(latest.counters, reusable, latest.state)


def _copy_networks(networks: nn.ModuleDict, weights: Tensors, multitask: bool) -> Iterator[str]:
    """Give each network all its saved weights, or none if its architecture differs. Yields a log line for each."""
    # With many tasks a tensor is named TASK.NETWORK.LAYER, and as tasks share layers, a network is one part for all.
    position = 1 if multitask else 0
    ours = networks.state_dict()
    network_of = {name: name.split(".")[position] for name in (*ours, *weights)}
    copied = copy_matching(networks, weights, network_of)
    for network in dict.fromkeys(network_of[name] for name in ours):
        if network in copied:
            yield f"{network}: starts from the weights of latest"
        else:
            yield f"{network}: is another network, and starts fresh"


def _learn(
    experiment: Experiment,
    folder: RunFolder,
    status: RunStatus,
    epochs: int,
    start: Checkpoint,
    stop_request: Callable[[], str],
) -> Iterator[str]:
    """Train from `start` with fresh optimizers, and save after each epoch or a stop. Yields log lines."""
    settings = experiment.run.learner
    began = time.time()
    prepare_process(settings.threads)
    torch.manual_seed(int(seeds(experiment.run.seed, "learner").generate_state(1)[0]))
    networks = experiment.networks()
    yield from _copy_networks(networks, start.networks, experiment.multitask)
    device = choose_device(settings.device, "learner.device")
    context = TrainingContext(settings, device, mixed_precision=experiment.mixed_precision)
    jobs = jobs_on_device(experiment, networks, device)
    warm_start_jobs(jobs, start.state)
    checkpoints = Checkpoints(folder, experiment.run, networks, jobs, context)
    checkpoints.save(Counters(WeightsInfo()))

    sweeps = {
        name: replace(spec, order="sweep", min_size=1, samples_per_insert=0)
        for name, spec in experiment.tables().items()
    }
    join_shards(folder.replay, sweeps)
    with (
        closing(open_server(sweeps, folder.path, "tcp://127.0.0.1:*", experiment.run.seed)) as server,
        closing(Monitor(folder, status, began, lambda: DirectLink(server.handle))) as monitor,
    ):
        replay = ReplayClient(Channel(DirectLink(server.handle)))
        trainer = Trainer(jobs, context, replay)
        stored = replay.channel.call(Status(brief=True)).body(ServerStatus)
        env_steps = stored.env_steps
        for name, table in stored.tables.items():
            if table.size:
                skip_to_next_pass(replay, name)
        for epoch in range(1, epochs + 1):
            means = run_epoch(trainer, replay, epoch - 1, epochs, stop_request)
            stopped = bool(stop_request())
            if not (context.updates or stopped):
                raise RunError("the run's replay holds too little for one update, as that of an on-policy run does")
            server.step(0.0)  # lets the server maintain its journal, as a job may have added rows
            context.check_finite(networks.state_dict())
            updates = context.updates
            checkpoints.save(Counters(WeightsInfo(0, updates, env_steps), updates, env_steps, saves=epoch))
            status.updates = updates
            status.progress = (epoch - 1 if stopped else epoch) / epochs
            position = {"step": updates, "env_steps": env_steps, "seconds": status.seconds, "epoch": epoch}
            folder.record("learner", prefix_collisions(means, position, "algorithm/") | position)
            monitor.update(())
            folder.write_status(status)
            yield " | ".join([f"epoch {epoch}/{epochs}", f"update {updates:,}", *describe_metrics(means)])
            if stopped:
                return
