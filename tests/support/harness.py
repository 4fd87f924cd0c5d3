"""Real servers, roles and commands for tests."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import safetensors.torch
import torch
from msgspec.structs import replace

import repertory
from learner.update import TrainingContext
from protocol.formats.checkpoint import Checkpoint, on_host
from protocol.formats.run_folder import RunFolder
from protocol.interfaces.experiment import Experiment
from protocol.messages import BoundLag, PutWeights, Sample, ServerStatus, Status, WeightsInfo
from protocol.process.role import RoleContext
from protocol.transport import wire
from protocol.transport.access import Access, Keys, free_address
from protocol.transport.channel import Channel
from protocol.transport.client import ReplayClient, read_batch
from protocol.transport.link import DirectLink, SocketLink
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings
from replay_server.server import ReplayServer

ROOT = Path(__file__).parents[2]
COMMAND = [str(Path(sys.executable).with_name("repertory"))]
# Compiling takes half a minute for each function, so only its own tests get a compiler.
os.environ["CXX"] = "no-compiler"
ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(Path(__file__).parent),
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
}
SMALL = {
    "algorithm.hidden": [16],
    "algorithm.n_step": 3,
    "algorithm.chunk_length": 10,
    "actors.environments": 4,
    "replay.min_size": 100,
    "learner.batch_size": 16,
    "learner.device": "cpu",
    "learner.publish_every": 10,
    "evaluation.episodes": 2,
    "stop.steps": 0,
    "stop.score": float("inf"),
}


SMALL_IMPALA = {key: value for key, value in SMALL.items() if not key.startswith(("algorithm.", "replay."))} | {
    "algorithm.hidden": [16],
    "algorithm.unroll_length": 4,
    "learner.batch_size": 8,
    "evaluation.episodes": 0,
}


def build_algorithm(settings):
    """The algorithm of a run of one task."""
    return build_experiment(settings).algorithm()


def experiment_of(algorithm):
    return Experiment(algorithm.run, {algorithm.task.name: algorithm})


def small_experiment(changes=None, preset="dqn-cartpole"):
    small = SMALL_IMPALA if "impala" in preset or "ppo" in preset else SMALL
    return build_experiment(read_settings(preset, small | (changes or {})))


def small_algorithm(changes=None, preset="dqn-cartpole"):
    return small_experiment(changes, preset).algorithm()


def train_small(out, changes=None, **options):
    settings = SMALL | {"stop.updates": 60} | (changes or {})
    return repertory.train("dqn-cartpole", out=out, settings=settings, serial=True, **options)


def flags(changes=None, base=SMALL):
    items = (base | (changes or {})).items()
    return [f"--set={key}={json.dumps(value).replace('Infinity', 'inf')}" for key, value in items]


def command(*arguments, **options):
    options = {"env": ENVIRONMENT, "timeout": 200} | options
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


def alive(processes):
    living = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living


def metrics(run, kind):
    rows = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["kind"] == kind]


def numbered(first, stop):
    return {"n": np.arange(first, stop)}


class Served:
    """A replay server on a real socket, in a thread."""

    def __init__(self, folder, specs):
        self.folder, self.specs, self.thread = folder, specs, None
        self.start()

    def start(self):
        address, keys = free_address(self.folder), Keys.of(self.folder)
        self.server = ReplayServer(self.specs, self.folder / "replay", address, keys, seed=0)
        keys.grant(self.folder, address)
        self.stopping = threading.Event()
        self.thread = threading.Thread(target=self.loop, daemon=True)
        self.thread.start()

    def loop(self):
        while not self.stopping.is_set():
            self.server.step(0.005)

    def stop(self):
        if self.thread:
            self.stopping.set()
            self.thread.join()
            self.thread = None
            self.server.close()

    def restart(self):
        self.stop()
        self.start()

    def connect(self, **options):
        return repertory.connect(self.folder / "connection.json", **options)

    def link(self, name="connection"):
        access = Access.read(self.folder / f"{name}.json")
        return SocketLink(access.replay, access)


def exchange(link, frames):
    link.send(frames)
    return wire.decode(wait_for(lambda: link.receive(0.5)))


class Stage:
    """A server and a run folder, for roles that a test steps by hand."""

    def __init__(self, path, experiment):
        self.experiment, self.folder = experiment, RunFolder(path)
        self.open()

    @property
    def algorithm(self):
        return self.experiment.algorithm()

    def open(self):
        path = self.folder.path
        self.server = ReplayServer(self.experiment.tables(), path / "replay", "tcp://127.0.0.1:*", Keys.of(path), 0)
        self.client = ReplayClient(Channel(self.connect()))

    def connect(self):
        return DirectLink(lambda peer, frames: self.server.handle(peer, frames))

    def role_context(self, **options):
        return RoleContext(self.folder, self.connect, time.monotonic(), **options)

    def status(self):
        return self.client.channel.call(Status()).body(ServerStatus)

    def sample(self, count, windows=None, fields=None):
        request = Sample("steps", count, 0, fields, windows or {}, passive=True)
        return read_batch(self.client.channel.call(request))

    def bound_lag(self, table, batch, max_lag):
        self.client.channel.call(BoundLag(table, batch, max_lag))

    def batches(self, job):
        """What it would get from the learner."""
        context = TrainingContext(self.experiment.run.learner, torch.device("cpu"))
        requests = {key: replace(read.request(), timeout=0) for key, read in job.reads.items()}
        return {key: context.to_device(read_batch(self.client.channel.call(one))) for key, one in requests.items()}

    def publish(self, networks, **info):
        data = np.frombuffer(safetensors.torch.save(on_host(networks.state_dict())), np.uint8)
        self.client.channel.call(PutWeights(WeightsInfo(**info)), {"weights": data})


def turns(count, *roles):
    for _ in range(count):
        for role in roles:
            role.step(0.0)


def optimizer_steps(checkpoint, optimizer):
    """The steps that the optimizer `JOB/KEY` has taken, by the checkpoint at this path."""
    state = Checkpoint.read(checkpoint).state
    return max(int(steps) for name, steps in state.items() if name.startswith(optimizer) and name.endswith("/step"))
