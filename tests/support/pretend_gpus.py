"""A Ray cluster on loopback whose GPUs are only numbers, and a backend on it whose roles only record where they run.

Ray changes its process's variables and signals, so each scenario runs as `python -m pretend_gpus SCENARIO FOLDER`.
"""

import json
import os
import secrets
import signal
import sys
import time
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from deploy.ray import setup
from deploy.ray.backend import RayBackend
from deploy.ray.reaper import reaper
from deploy.role_kinds import FIRST_LEARNER, INFERENCE_SERVER, RoleId

SECOND_LEARNER = RoleId("learner", 1)
ACTORS = [RoleId("actor", slot) for slot in range(4)]


class IdleRole:
    """A role that writes its host, its GPU and its process id to `path`, and then idles."""

    def __init__(self, path):
        import ray

        host = ray.get_runtime_context().get_node_labels()["host"]
        note = {"place": [host, os.environ.get("CUDA_VISIBLE_DEVICES")], "pid": os.getpid()}
        path.with_suffix(".partial").write_text(json.dumps(note))
        path.with_suffix(".partial").rename(path)

    def step(self, wait):
        time.sleep(wait)
        return True

    def close(self):
        pass


class PretendRun:
    """Starts idle roles with the specs that a real run would give them."""

    def __init__(self, folder, cluster, head_gpus):
        self.folder = folder
        self.cluster = cluster
        self.head_gpus = head_gpus
        self.backend = RayBackend(folder, head_gpus, 0, cluster.address)

    def start(self, changes, *roles):
        from harness import small_experiment
        from pretend_gpus import IdleRole  # by a name that workers can import

        from deploy.roles import RoleFactory

        experiment = small_experiment({"learner.device": "auto"} | changes)
        factory = RoleFactory(
            experiment,
            experiment.tables(),
            SimpleNamespace(act=""),
            self.head_gpus,
            False,
            False,
        )
        for role in roles:
            record = self.folder / role.name
            record.unlink(missing_ok=True)
            spec, _ = factory.role(role, SimpleNamespace())
            self.backend.start(spec, partial(IdleRole, record), np.random.SeedSequence(0))

    def until(self, condition):
        """Poll the backend until `condition` holds of the list of roles that have just ended."""
        deadline = time.monotonic() + 120
        while not condition(self.backend.poll(0.1)):
            assert time.monotonic() < deadline, self.backend.pending()

    def note(self, role):
        """Wait until the role runs, and return what it recorded."""
        self.until(lambda _: (self.folder / role.name).exists())
        return json.loads((self.folder / role.name).read_text())

    def close(self):
        self.backend.close()


def node(name, gpus, actors=True):
    labels = {"host": name, setup.ACTORS_LABEL: "yes" if actors else "no"}
    return {"num_cpus": 0, "num_gpus": gpus, "labels": labels, "object_store_memory": 80 * 2**20}


@contextmanager
def pretend_run(folder, head):
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    setup._import_ray()
    from ray.cluster_utils import Cluster

    scratch = setup._scratch()
    # Otherwise this cluster is noted in /tmp/ray as the machine's current one.
    os.environ["RAY_TMPDIR"] = str(scratch)
    (scratch / "ray").mkdir()
    with reaper(scratch) as adopt, setup._home(scratch):
        cluster = Cluster(True, head_node_args=head | {"include_dashboard": False, "temp_dir": str(scratch)})
        try:
            adopt()
            with closing(PretendRun(folder, cluster, head["num_gpus"])) as started:
                yield started
        finally:
            cluster.shutdown()


def shared_gpus(folder):
    """Two learners and the ACT service on two GPUs, and more actors than fit. Each of the three is killed."""
    changes = {"learner.count": 2, "actors.device": "auto", "actors.gpu_share": 0.4}
    kept = [FIRST_LEARNER, SECOND_LEARNER, INFERENCE_SERVER]
    with pretend_run(folder, node("head", 2)) as run:
        run.start(changes, *kept, *ACTORS[:3])
        before = {role.name: run.note(role)["place"] for role in kept}
        assert before["learner"] != before["learner-1"], before
        run.until(lambda _: len(run.backend.pending()) == 2)
        for role in kept:
            os.kill(run.note(role)["pid"], signal.SIGKILL)
            run.until(bool)
            if role == SECOND_LEARNER:  # as the role manager does with the ranks that outlive a dead one
                run.backend.kill(role)
            run.start(changes, role)
            run.note(role)
        return {"before": before, "after": {role.name: run.note(role)["place"] for role in kept}}


def unequal_hosts(folder):
    """A head with a GPU and a host without. Then a host with one joins, and is lost."""
    auto = {"actors.device": "auto"}
    cuda = {"actors.device": "cuda"}
    seen = {}
    with pretend_run(folder, node("head", 1, actors=False)) as run:
        run.cluster.add_node(**node("plain", 0))
        run.start(auto, FIRST_LEARNER, ACTORS[0])
        run.start(cuda, ACTORS[1])
        seen["auto"] = run.note(ACTORS[0])["place"]
        seen["waiting"] = run.backend.pending()[ACTORS[1]]
        strong = run.cluster.add_node(**node("strong", 1))
        seen["cuda"] = run.note(ACTORS[1])["place"]
        run.start(auto, *ACTORS[2:])
        mixed = {run.note(role)["place"][0]: role for role in ACTORS[2:]}
        seen["mixed"] = sorted(run.note(role)["place"] for role in mixed.values())
        run.cluster.remove_node(strong, allow_graceful=True)
        run.until(lambda ended: mixed["strong"] in [one.role for one in ended])
        run.start(auto, mixed["strong"])
        seen["moved"] = run.note(mixed["strong"])["place"]
    return seen


if __name__ == "__main__":
    result = {"shared_gpus": shared_gpus, "unequal_hosts": unequal_hosts}[sys.argv[1]](Path(sys.argv[2]))
    Path(sys.argv[2], "result.json").write_text(json.dumps(result))
