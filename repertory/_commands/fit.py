"""`repertory fit`: a new run that learns from an old one's replay."""

import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from deploy.monitor import Monitor
from deploy.placement import Placement
from deploy.standalone import open_server
from learner.checkpoints import Checkpoints
from learner.context import DivergedError, TrainingContext
from learner.fit import run_epoch, skip_to_next_pass
from learner.log import describe_metrics
from protocol.devices import choose_device, prepare_process
from protocol.errors import InputError, RunError
from protocol.experiment import Experiment
from protocol.formats.checkpoint import Counters, Tensors, under
from protocol.formats.metrics import prefix_collisions
from protocol.formats.run_folder import STATUS_FORMAT, RunFolder, RunStatus
from protocol.messages import ServerStatus, Status, WeightsInfo
from protocol.role import seeds
from protocol.transport.channel import Channel
from protocol.transport.client import ReplayClient
from protocol.transport.link import DirectLink
from repertory._launch.changes import changed_settings, overwritten, rebuild, shapes
from repertory._launch.launch import check_runnable, check_unused, claim
from repertory._launch.resume import read_trained
from repertory._launch.stored_replay import check_replay, mend
from repertory._views.history import write_scores


def fit(run: Path, epochs: int, out: Path, changes: Mapping[str, Any]) -> None:
    """The old run stays as it is."""
    source, out = RunFolder.open(run), out.expanduser()
    with ExitStack() as stack:
        with ExitStack() as copying:
            copying.callback(os.close, source.lock())
            check_unused(out)
            old, experiment = rebuild(source, {"learner.init_from": "", **changes})
            _check_changes(old, experiment)
            check_runnable(experiment, out, Placement(serial=True))
            if not any(source.replay.glob("tables/*/*.segment")):
                raise InputError(f"{run} has no stored replay to learn from")
            poisoned = check_replay(source, experiment.tables())
            latest = read_trained(source, source.saved_status())
            weights = latest.networks if latest else {}
            # A network that lacks some of its tensors starts fresh, and so takes the new setting.
            undone = {name for names in overwritten(old.run, experiment, weights).values() for name in names}
            weights = {name: tensor for name, tensor in weights.items() if name not in undone}
            folder, lock = claim(out)
            stack.callback(os.close, lock)
            shutil.copytree(source.replay, folder.replay)
        status = RunStatus(STATUS_FORMAT, "training")
        folder.write_status(status)
        folder.write_config(experiment.run)
        try:
            for line in chain(mend(folder, poisoned), _learn(experiment, folder, status, epochs, weights)):
                folder.log(line)
                print(line, flush=True)
            status.state, status.reason = "finished", f"{epochs} epochs are done"
        except DivergedError as error:
            status.state, status.reason = "failed", str(error)
            raise RunError(str(error)) from None
        except KeyboardInterrupt:
            status.state, status.reason = "stopped", "on request (SIGINT), with the last whole epoch saved"
        finally:
            folder.write_status(status, durable=True)
        write_scores(folder)


def _check_changes(old: Experiment, new: Experiment) -> None:
    if new.run.learner.init_from:
        raise InputError("learner.init_from has no effect on fit, which starts from the run's own latest")
    for key in changed_settings(old.run, new.run):
        if key in (f"algorithm.{name}" for algorithm in new.algorithms.values() for name in algorithm.recorded_by):
            raise InputError(f"{key} has no effect on fit, as replay holds finished targets. Change it on resume")


def _learn(
    experiment: Experiment, folder: RunFolder, status: RunStatus, epochs: int, weights: Tensors
) -> Iterator[str]:
    settings, began = experiment.run.learner, time.time()
    prepare_process(settings.threads)
    torch.manual_seed(int(seeds(experiment.run.seed, "learner").generate_state(1)[0]))
    networks = experiment.networks()
    for name, network in networks.items():
        kept = _take_weights(network, under(f"{name}.", weights))
        yield f"{name}: {'starts from the weights of latest' if kept else 'is another network, and starts fresh'}"
    context = TrainingContext(settings, choose_device(settings.device, "learner.device"))
    jobs = experiment.jobs(networks.to(context.device))
    checkpoints = Checkpoints(folder, settings, networks, jobs)
    checkpoints.save(Counters(WeightsInfo()))

    swept = {
        name: replace(spec, order="sweep", min_size=1, samples_per_insert=0)
        for name, spec in experiment.tables().items()
    }
    with (
        closing(open_server(swept, folder.path, "tcp://127.0.0.1:*", experiment.run.seed)) as server,
        closing(Monitor(folder, status, began, lambda: DirectLink(server.handle))) as monitor,
    ):
        replay = ReplayClient(Channel(DirectLink(server.handle)))
        stored = replay.channel.call(Status(brief=True)).body(ServerStatus)
        steps = stored.env_steps
        for table in (name for name, table in stored.tables.items() if table.size):
            skip_to_next_pass(replay, table)
        for epoch in range(epochs):
            means = run_epoch(jobs, replay, context, epoch, epochs)
            server.step(0.0)  # its upkeep: a job may have added rows
            context.check_finite(networks.state_dict())
            checkpoints.save(Counters(WeightsInfo(0, context.updates, steps), context.updates, steps, epoch + 1))
            status.updates, status.seconds, status.progress = context.updates, time.time() - began, (epoch + 1) / epochs
            where = {"step": context.updates, "env_steps": steps, "seconds": status.seconds, "epoch": epoch + 1}
            folder.record("learner", prefix_collisions(means, where, "algorithm/") | where)
            monitor.update(())
            folder.write_status(status)
            yield " | ".join([f"epoch {epoch + 1}/{epochs}", f"step {context.updates:,}", *describe_metrics(means)])


def _take_weights(network: nn.Module, weights: Tensors) -> bool:
    """All of them, or none if the network is another."""
    same = shapes(network.state_dict()) == shapes(weights)
    if same:
        network.load_state_dict(weights)
    return same
