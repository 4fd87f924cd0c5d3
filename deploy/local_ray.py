"""Starts a private Ray that listens on loopback only and contacts no other address.

Ray reads some of these variables as it is imported, so nothing may import it before `start`.
"""

import contextlib
import logging
import os
import secrets
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path

from deploy.janitor import janitor

_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Or Ray looks for its own address by routing to a public DNS server, and listens on that.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    # Workers get nice 15 by default, the learner too. Ours choose for themselves.
    "RAY_worker_niceness": "0",
    # A role imports numpy before it can set its thread counts.
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}
# The smallest that Ray takes. Data goes through ZeroMQ, not through Ray's object store.
_OBJECT_STORE_BYTES = 80 * 2**20


@contextlib.contextmanager
def local_ray(gpus: int) -> Iterator[None]:
    # Not TMPDIR, which is often too long for the Unix sockets that Ray puts below it.
    scratch = Path(tempfile.mkdtemp(prefix="repertory", dir=os.environ.get("RAY_TMPDIR", "/tmp")))
    # Without this file in its home, Ray's head asks cloud metadata services which cloud it is in.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(_VARIABLES, RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray

    # The supervisor reports a worker's death in one line. Ray would add a paragraph, whatever it is told.
    ray._private.worker._worker_logs_enabled = False

    # Ray has no setting that leaves out its dashboard, autoscaler and log forwarder. A run uses none of the three, and
    # each costs as much to start as an actor's own process.
    for helper in ("start_api_server", "start_monitor", "start_log_monitor"):
        setattr(ray._private.node.Node, helper, lambda *_, **__: None)

    with janitor(scratch) as adopt:
        try:
            # Ray puts the current folder first on its workers' import path.
            with _home(scratch), contextlib.chdir(scratch), _own_signals():
                ray.init(
                    address="local",
                    num_gpus=gpus,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    _temp_dir=str(scratch),
                )
            adopt()
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def _home(folder: Path) -> Iterator[None]:
    real = os.environ.get("HOME")
    os.environ["HOME"] = str(folder)
    try:
        yield
    finally:
        del os.environ["HOME"]
        if real is not None:
            os.environ["HOME"] = real


@contextlib.contextmanager
def _own_signals() -> Iterator[None]:
    """Ray makes SIGTERM exit at once, which would skip the last checkpoint."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
