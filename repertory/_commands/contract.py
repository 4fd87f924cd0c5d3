"""The contract suite: what the runtime promises every algorithm, tried on a few updates in this process.

`repertory check` runs it on a user's config, and the tests on every built-in algorithm.
"""

import math
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from actors.actor import Actor
from actors.environments.instances import is_scarce
from actors.environments.simulators import is_batched
from deploy.shards import open_server
from learner.job_modules import job_modules, jobs_on_device
from learner.loop import Learner
from learner.members.tasks import MultitaskExperiment
from learner.thread_group import Meeting, ThreadGroup
from learner.update import TrainingContext
from protocol.errors import InputError
from protocol.formats.checkpoint import Tensors, on_host
from protocol.formats.run_folder import RunFolder
from protocol.interfaces.experiment import Experiment
from protocol.process.role import RoleContext
from protocol.settings import Settings
from protocol.tables import Batch
from protocol.transport.link import DirectLink, Link
from protocol.transport.peers import Peer
from protocol.transport.wire import Frames
from repertory._commands.export import export
from repertory._launch.build import record_spaces
from repertory._launch.trust import trusting

UPDATES = 2  # in each trial. Two reach a step that a job takes only every second time
ENVIRONMENTS = 4
MOVES = 20


def trial_changes(run: Settings) -> dict[str, Any]:
    """The changes of settings that make `run` small enough for `check_contract`."""
    batched = any(map(is_batched, run.env.each()))
    return {
        "env.max_moves": min(run.env.max_moves or MOVES, MOVES),
        "actors.environments": run.actors.environments if batched else min(run.actors.environments, ENVIRONMENTS),
        "replay.min_size": min(run.replay.min_size, MOVES),
        "replay.samples_per_insert": 0,
        "learner": {"count": 1, "init_from": ""},
        "stop": {"minutes": 0, "steps": 0, "updates": 0, "score": math.inf},
    }


def check_contract(experiment: Experiment) -> Iterator[str]:
    """Try an experiment that has the `trial_changes`, and yield a line for each part of the contract.

    A failure to train or resume is raised. Any other gives a line that starts with "Warning", since a run may never
    need that part.
    """
    with open_trial(experiment) as trial:
        trained = trial.train()
        _compare(trained, trial.restored(), "after a resume")
        trial.train()
        yield "Resumed with the same weights, optimizers and step counts"
        yield from _unsaved_modules(experiment)
        yield _attempt("export", lambda: _export(trial))
        yield _attempt("run on another device than the CPU", lambda: _on_meta_device(trial))
    yield _attempt("train on two learners", lambda: _two_learners(experiment, "Two learners stayed equal"))
    if experiment.multitask or is_scarce(experiment.algorithm().run.env):  # a second task needs a second instance
        return
    if not (experiment.algorithm().task.game or experiment.algorithm().task.agents):
        twice = MultitaskExperiment(experiment.run, dict.fromkeys(("first", "second"), experiment.algorithm()))
        yield _attempt("train on two tasks", lambda: _two_tasks(twice))


def _attempt(what: str, part: Callable[[], str]) -> str:
    try:
        return part()
    except Exception as error:  # a user's code may raise anything
        cause = str(error).strip().partition("\n")[0]
        return f"Warning: it cannot {what}: {type(error).__name__}: {cause}"


class _Trial:
    """A run folder and a replay server, with one actor and any number of learners that are stepped by hand."""

    def __init__(self, experiment: Experiment, folder: RunFolder, serve: Callable[[Peer, Frames], None]) -> None:
        self.experiment = experiment
        self.folder = folder
        self._serve = serve
        self._lock = threading.RLock()
        self._origin = time.monotonic()
        self._launches = 0
        self.batches: dict[str, Mapping[str, Batch[Tensor]]] = {}  # by job: those of its latest update
        self.actor = Actor(experiment, self._role_context(0))

    def connect(self) -> Link:
        return _LockedLink(self._serve, self._lock)

    def _role_context(self, slot: int) -> RoleContext:
        return RoleContext(self.folder, self.connect, self._origin, slot, (self._launches, 0))

    def train(self, rank: int = 0, meeting: Meeting | None = None) -> Tensors:
        """Start a learner from the folder, make `UPDATES` updates and save. Returns the learner's state."""
        if meeting:
            learner = Learner(self.experiment, self._role_context(rank), 2, ThreadGroup(meeting, rank))
        else:
            self._launches += 1
            learner = Learner(self.experiment, self._role_context(rank))
        learner.on_update = self.batches.__setitem__
        target = learner.updates + UPDATES
        while learner.updates < target:
            if rank == 0:
                self.actor.step(0.0)
            learner.step(0.0)
        learner.close()
        return on_host(learner.state())

    def restored(self) -> Tensors:
        """The state of a learner that has just started from the folder."""
        with closing(Learner(self.experiment, self._role_context(0))) as learner:
            return on_host(learner.state())


class _LockedLink(DirectLink):
    """A link to a server that several threads share."""

    def __init__(self, serve: Callable[[Peer, Frames], None], lock: threading.RLock) -> None:
        super().__init__(serve)
        self._lock = lock

    def send(self, frames: Frames) -> None:
        with self._lock:
            super().send(frames)

    def close(self) -> None:
        with self._lock:
            super().close()


@contextmanager
def open_trial(experiment: Experiment) -> Iterator[_Trial]:
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        folder = RunFolder(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        server = open_server(experiment.tables(), folder.path, "tcp://127.0.0.1:*", experiment.run.seed)
        stack.callback(server.close)
        trial = _Trial(experiment, folder, server.handle)
        stack.callback(trial.actor.close)
        yield trial


def _compare(expected: Tensors, found: Tensors, when: str) -> None:
    for name in sorted(expected.keys() | found.keys()):
        if name not in expected or name not in found or not torch.equal(expected[name], found[name]):
            raise InputError(f"{name} differs {when}")


def _unsaved_modules(experiment: Experiment) -> Iterator[str]:
    """A warning for each module that a job keeps as an attribute, and that no checkpoint would hold."""
    networks = experiment.networks()
    jobs = experiment.jobs(networks)
    saved = {tensor for module in (networks, *job_modules(jobs).values()) for tensor in module.parameters()}
    for job_name, job in jobs.items():
        for name, part in getattr(job, "__dict__", {}).items():
            if isinstance(part, nn.Module) and not saved.issuperset(part.parameters()):
                yield f"Warning: `{name}` is not in the `state` of job {job_name!r}, so a resume would build it anew"


def _export(trial: _Trial) -> str:
    experiment = trial.experiment
    task, algorithm = next(iter(experiment.algorithms.items()))
    member = next(iter(algorithm.members.values()))
    if not member.graphs(experiment.networks()):
        return "It has no `graphs`, so `repertory export` will refuse it"
    trial.folder.write_config(experiment.run)
    record_spaces(trial.folder, experiment)
    with trusting(everything=True):  # the folder names only what this trial is running already
        list(export(trial.folder.path, "latest", trial.folder.path / "agent.onnx", task))
    return "Exported to ONNX"


def _on_meta_device(trial: _Trial) -> str:
    """Update on torch's meta device, which holds no data, so a tensor that is left on the CPU raises as on a GPU."""
    experiment = trial.experiment
    context = TrainingContext(experiment.run.learner, torch.device("meta"), mixed_precision=experiment.mixed_precision)
    # A move to a GPU keeps each parameter's identity, which optimizers rely on. One to this device needs telling to.
    swapping = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        jobs = jobs_on_device(experiment, experiment.networks(), context.device)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swapping)
    for name, batches in trial.batches.items():
        on_device = {key: moved(batch, "meta") for key, batch in batches.items()}
        context.steps = 0
        try:
            for _ in range(UPDATES):
                context.run(jobs[name], on_device)
        except NotImplementedError as error:
            if "Meta kernel" not in str(error):
                raise
            return f"Job {name!r} was not tried on another device, as torch's meta device lacks one of its operations"
    return "Updated on torch's meta device, which stands in for a GPU"


def moved(batch: Batch[Tensor], device: str) -> Batch[Tensor]:
    return replace(
        batch,
        data={name: tensor.to(device) for name, tensor in batch.data.items()},
        mask={name: tensor.to(device) for name, tensor in batch.mask.items()},
        probability=batch.probability.to(device),
    )


def _two_learners(experiment: Experiment, success: str) -> str:
    meeting = Meeting(2)

    def train(trial: _Trial, rank: int) -> Tensors | None:
        try:
            return trial.train(rank, meeting)
        except threading.BrokenBarrierError:  # the other rank failed, and raises the cause
            return None
        except BaseException:
            meeting.barrier.abort()
            raise

    with open_trial(experiment) as trial, ThreadPoolExecutor(1) as pool:
        other = pool.submit(train, trial, 1)
        first = train(trial, 0)
        second = other.result()
    assert first is not None and second is not None
    _compare(first, second, "between the learners")
    return success


def _two_tasks(experiment: Experiment) -> str:
    with open_trial(experiment) as trial:
        _compare(trial.train(), trial.restored(), "after a resume")
    return _two_learners(experiment, "Trained on two tasks, with one learner and with two")
