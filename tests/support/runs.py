"""Following a live run on Ray."""

from contextlib import contextmanager

from harness import wait_for
from witness import Witness, faults

import repertory
from repertory._api.run import Run

PROBE = {"env.id": "games:Probe-v0", "learner.log_seconds": 0.5}


def opened(path):
    """Wait until a starting run has made its folder, and return its handle."""
    wait_for((path / "config.toml").exists)
    return Run(path)


def status_when(run, condition):
    """Wait for a status that meets `condition`, and return it. Fails as soon as the run does."""

    def check():
        status = run.status()
        assert status["state"] != "failed", status["reason"]
        return status if condition(status) else None

    return wait_for(check, 240)


def playing(count):
    """A condition for `status_when`: exactly `count` actors report, and each has received weights."""
    return lambda status: len(status["actors"]) == count and all(actor["weights_version"] for actor in status["actors"])


def advances(run):
    """Wait for 500 more updates and env steps, which is more than prefetched batches and unspent credit allow."""
    before = status_when(run, lambda status: status["state"] == "training")
    return status_when(run, lambda status: all(status[key] > before[key] + 500 for key in ("updates", "env_steps")))


@contextmanager
def witnessed(run):
    """Add numbered chunks during the block, then check that the server holds each acknowledged one exactly once."""
    witness = Witness(run.path, pause=0.02)
    wait_for(lambda: witness.acknowledged)
    yield
    # The witness waits out the server's absence, so it may have had no turn since. Some chunks must follow a restart.
    enough = witness.acknowledged + 10
    wait_for(lambda: witness.acknowledged > enough)
    witness.stop()
    with repertory.connect(run.path / "connection.json", timeout=60) as replay:
        table = replay.status()["tables"]["steps"]
        assert table["size"] == table["inserted"], "nothing was evicted"
        chunks = replay.sample_sequences("steps", 2**22, fields=["weights_version"])
    assert chunks.sweep_end, "one batch held the whole table"
    assert faults(chunks.data["weights_version"].tolist(), range(1, witness.acknowledged + 1)) == {}
