"""A Ray cluster on loopback whose GPUs are only numbers, and a crew on it whose roles only say where they run.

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

from deploy.ray import setup
from deploy.ray.backend import RayBackend
from deploy.ray.reaper import reaper


class Noting:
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


class Company:
    """The posts are those of a real run."""

    def __init__(self, folder, cluster, head_gpus):
        self.folder, self.cluster, self.head_gpus = folder, cluster, head_gpus
        self.backend = RayBackend(folder, head_gpus, 0, cluster.address)

    def start(self, changes, *names):
        from harness import small_experiment
        from pretend_gpus import Noting  # by a name that workers can import

        from deploy.roles import RoleFactory

        factory = RoleFactory(
            small_experiment({"learner.device": "auto"} | changes), "", "", self.head_gpus, False, False
        )
        for name in names:
            (self.folder / name).unlink(missing_ok=True)
            self.backend.start(factory.role(name, SimpleNamespace())[0], partial(Noting, self.folder / name))

    def until(self, condition):
        deadline = time.monotonic() + 120
        while not condition(self.backend.poll(0.1)):
            assert time.monotonic() < deadline, self.backend.pending()

    def note(self, name):
        self.until(lambda _: (self.folder / name).exists())
        return json.loads((self.folder / name).read_text())

    def close(self):
        self.backend.close()


def node(name, gpus, actors=True):
    labels = {"host": name, setup.ACTORS_LABEL: "yes" if actors else "no"}
    return {"num_cpus": 0, "num_gpus": gpus, "labels": labels, "object_store_memory": 80 * 2**20}


@contextmanager
def company(folder, head):
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    setup._import_ray()
    from ray.cluster_utils import Cluster

    scratch = setup._scratch()
    # Or this cluster is noted in /tmp/ray as the machine's current one.
    os.environ["RAY_TMPDIR"] = str(scratch)
    (scratch / "ray").mkdir()
    with reaper(scratch) as adopt, setup._home(scratch):
        cluster = Cluster(True, head_node_args=head | {"include_dashboard": False, "temp_dir": str(scratch)})
        try:
            adopt()
            with closing(Company(folder, cluster, head["num_gpus"])) as started:
                yield started
        finally:
            cluster.shutdown()


def shared_gpus(folder):
    """Two learners and the ACT service on two GPUs, and more actors than fit. Each of the three is killed."""
    changes = {"learner.count": 2, "actors.device": "auto", "actors.gpu_share": 0.4}
    kept = ["learner", "learner-1", "act"]
    with company(folder, node("head", 2)) as run:
        run.start(changes, *kept, "actor-0", "actor-1", "actor-2")
        before = {name: run.note(name)["place"] for name in kept}
        assert before["learner"] != before["learner-1"], before
        run.until(lambda _: len(run.backend.pending()) == 2)
        for name in kept:
            os.kill(run.note(name)["pid"], signal.SIGKILL)
            run.until(bool)
            if name == "learner-1":  # as the roster does with the ranks that outlive a dead one
                run.backend.kill(name)
            run.start(changes, name)
            run.note(name)
        return {"before": before, "after": {name: run.note(name)["place"] for name in kept}}


def unequal_hosts(folder):
    """A head with a GPU and a host without. Then a host with one joins, and is lost."""
    auto, cuda, seen = {"actors.device": "auto"}, {"actors.device": "cuda"}, {}
    with company(folder, node("head", 1, actors=False)) as run:
        run.cluster.add_node(**node("plain", 0))
        run.start(auto, "learner", "actor-0")
        run.start(cuda, "actor-1")
        seen["auto"] = run.note("actor-0")["place"]
        seen["waiting"] = run.backend.pending()["actor-1"]
        strong = run.cluster.add_node(**node("strong", 1))
        seen["cuda"] = run.note("actor-1")["place"]
        run.start(auto, "actor-2", "actor-3")
        mixed = {run.note(name)["place"][0]: name for name in ("actor-2", "actor-3")}
        seen["mixed"] = sorted(run.note(name)["place"] for name in mixed.values())
        run.cluster.remove_node(strong, allow_graceful=True)
        run.until(lambda ended: mixed["strong"] in [one.name for one in ended])
        run.start(auto, mixed["strong"])
        seen["moved"] = run.note(mixed["strong"])["place"]
    return seen


if __name__ == "__main__":
    result = {"shared_gpus": shared_gpus, "unequal_hosts": unequal_hosts}[sys.argv[1]](Path(sys.argv[2]))
    Path(sys.argv[2], "result.json").write_text(json.dumps(result))
