"""Starts or joins Ray so that it contacts no address that the user did not name.

All that Repertory knows of Ray's insides is here. Ray reads some of these variables as it is imported, so nothing may
import it earlier.
"""

import contextlib
import logging
import math
import os
import secrets
import signal
import socket
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from deploy.ray.reaper import reaper
from protocol.errors import InputError

# A node that carries this label with the value "no" gets no actors.
ACTORS_LABEL = "repertory-actors"
PORTS = 1000  # that a node may use, from its first

_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Or Ray looks for its own address by routing to a public DNS server, and listens on that.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",
    # Workers get nice 15 by default, the learner too. Ours choose for themselves.
    "RAY_worker_niceness": "0",
    # A role imports numpy before it can set its thread counts.
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}
_QUIET = {"log_to_driver": False, "logging_level": logging.ERROR}
# The smallest that Ray takes. Data goes through ZeroMQ, not through Ray's object store.
_OBJECT_STORE_BYTES = 80 * 2**20
_HEALTH_CHECK_SECONDS = 3


def _import_ray() -> Any:
    os.environ.update(_VARIABLES)
    import ray

    # The supervisor reports a worker's death in one line. Ray would add a paragraph, whatever it is told.
    ray._private.worker._worker_logs_enabled = False

    # Ray has no setting that leaves out its dashboard, autoscaler and log forwarder. A run uses none of the three, and
    # each costs as much to start as an actor's own process.
    for helper in ("start_api_server", "start_monitor", "start_log_monitor"):
        setattr(ray._private.node.Node, helper, lambda *_, **__: None)
    return ray


@contextlib.contextmanager
def local_ray(gpus: int) -> Iterator[Any]:
    """A private Ray on loopback. Yields the module."""
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    ray, scratch = _import_ray(), _scratch()
    with reaper(scratch) as adopt:
        try:
            # Ray puts the current folder first on its workers' import path.
            with _home(scratch), contextlib.chdir(scratch), _own_signals():
                options = {"object_store_memory": _OBJECT_STORE_BYTES, "include_dashboard": False, **_QUIET}
                ray.init(address="local", num_gpus=gpus, _temp_dir=str(scratch), **options)
            adopt()
            yield ray
        finally:
            ray.shutdown()


@contextlib.contextmanager
def joined_ray(address: str) -> Iterator[Any]:
    """A cluster of which this machine is a node. Its token comes from Ray's own variables. Yields the module."""
    ray = _import_ray()
    try:
        with contextlib.chdir("/"), _own_signals():
            ray.init(address=address, **_QUIET)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}, from one of its own nodes: {error}") from None
    try:
        yield ray
    finally:
        ray.shutdown()


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdecimal() and 0 < int(port[:6]) < 2**16 - PORTS):
        raise InputError(f"Ray's address is its head's HOST:PORT, not {address!r}")
    return host, int(port)


def check_head(address: str) -> None:
    """Ray itself would try for many minutes."""
    host_and_port = split_address(address)
    try:
        socket.create_connection(host_and_port, timeout=5).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f"no Ray head answers at {address}: {error}") from None


@contextlib.contextmanager
def ray_node(head: str, own_ip: str | None, actors: bool, patience: float, gpus: int) -> Iterator[Callable[[], bool]]:
    """The head itself, or with `own_ip` a node that joins it. Yields a function that says whether it still lives.

    The head gives a node up after `patience` seconds of silence.
    """
    head_ip, port = split_address(head)
    os.environ["RAY_AUTH_MODE"] = "token"
    if own_ip:
        check_head(head)
        role: dict[str, Any] = {"gcs_address": head}
    else:
        health = {
            "health_check_period_ms": 1000 * _HEALTH_CHECK_SECONDS,
            "health_check_timeout_ms": 1000 * _HEALTH_CHECK_SECONDS,
            "health_check_failure_threshold": math.ceil(patience / _HEALTH_CHECK_SECONDS),
            "gcs_rpc_server_reconnect_timeout_s": math.ceil(2 * patience),
        }
        role = {"gcs_server_port": port, "_system_config": health}
    _check_free(own_ip or head_ip, range(port + bool(own_ip), port + 3))
    ray, scratch = _import_ray(), _scratch()
    with reaper(scratch) as adopt:
        parameters = ray._private.parameter.RayParams(
            node_ip_address=own_ip or head_ip,
            num_gpus=gpus,
            node_manager_port=port + 1,
            object_manager_port=port + 2,
            min_worker_port=port + 3,
            max_worker_port=port + PORTS - 1,
            labels={ACTORS_LABEL: "yes" if actors else "no"},
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            temp_dir=str(scratch),
            **role,
        )
        with contextlib.nullcontext() if own_ip else _home(scratch), _own_signals():
            node = ray._private.node.Node(parameters, head=not own_ip)
        adopt()
        try:
            yield lambda: not {"raylet", "gcs_server"}.intersection(kind for kind, _ in node.dead_processes())
        finally:
            adopt()
            node.kill_all_processes(check_alive=False, allow_graceful=True)


def _check_free(ip: str, ports: range) -> None:
    for port in ports:
        try:
            socket.create_server((ip, port)).close()
        except OSError as error:
            raise InputError(f"Ray cannot listen on {ip}:{port}: {os.strerror(error.errno or 0)}") from None


def _scratch() -> Path:
    # Not TMPDIR, which is often too long for the Unix sockets that Ray puts below it.
    scratch = Path(tempfile.mkdtemp(prefix="repertory", dir=os.environ.get("RAY_TMPDIR", "/tmp")))
    # Without this file in its home, Ray's head asks cloud metadata services which cloud it is in.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    return scratch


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
    """Keep signals from ending Ray before the last checkpoint is saved.

    Ray makes SIGTERM exit at once. And a closing terminal sends SIGHUP to Ray's processes too, so they inherit a block.
    """
    handler = signal.getsignal(signal.SIGTERM)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        signal.signal(signal.SIGTERM, handler)
