"""Starts or joins Ray so that it contacts no address that the user did not name.

Every use of Ray's private API is in this file. Ray reads some of the environment variables below as it is imported,
so nothing may import it earlier.
"""

import contextlib
import ipaddress
import logging
import math
import os
import secrets
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from deploy.ray.reaper import reaper
from deploy.ray.tls import using_tls
from protocol.errors import InputError, RunError

# A node that carries this label with the value "no" gets no actors.
ACTORS_LABEL = "repertory-actors"
# A node that carries this label with the value "yes" gets learners, and one with "no" never does.
LEARNERS_LABEL = "repertory-learners"
# Only a run whose own node carries this label with the value "yes" puts learners on other hosts.
TRUSTED_LABEL = "repertory-trusted-network"
TLS_LABEL = "repertory-tls"  # marks a node whose certificates derive from the cluster's token
PRIVATE_LABEL = "repertory-private"  # marks the Ray that one run has started for itself
PORTS = 1000  # consecutive ports that a node may use, starting at the head's

_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray looks for its own address by routing to a public DNS server, and listens on that.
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
_REGISTRATION_SECONDS = 3.0  # after this, a start is left to Ray's own wait and its errors


def _import_ray() -> Any:
    os.environ.update(_VARIABLES)
    import ray

    patch_ray(ray)
    return ray


def patch_ray(ray: Any) -> None:
    """Turn off the parts of Ray for which it has no setting."""
    # The supervisor reports a worker's death in one line. Ray would add a paragraph, whatever it is told.
    _replace_attribute(ray, "_private.worker._worker_logs_enabled", False)

    # Ray has no setting that leaves out its dashboard, autoscaler and log forwarder. A run uses none of the three, and
    # each costs as much to start as an actor's own process.
    for helper in ("start_api_server", "start_monitor", "start_log_monitor"):
        _replace_attribute(ray, f"_private.node.Node.{helper}", lambda *_, **__: None)


def _replace_attribute(ray: Any, path: str, value: object) -> Any:
    """Replace `ray.<path>`, and return its old value. Setting a name that Ray has renamed would silently do nothing."""
    owner_path, _, name = path.rpartition(".")
    try:
        old = attrgetter(path)(ray)
    except AttributeError:
        raise RunError(
            f"Ray {ray.__version__} has no ray.{path}, which Repertory replaces so that Ray starts quickly and "
            "quietly. Install an older Ray or a newer Repertory, or train with --serial"
        ) from None
    setattr(attrgetter(owner_path)(ray), name, value)
    return old


@contextlib.contextmanager
def _prompt_registration(ray: Any) -> Iterator[None]:
    """Let a head that starts in this block go on as soon as its node has registered. Ray looks only once a second."""
    path = "_private.node.Node.start_ray_processes"

    def start_and_wait(node: Any) -> None:
        start(node)
        deadline = time.monotonic() + _REGISTRATION_SECONDS
        while time.monotonic() < deadline and not node.get_gcs_client().get_all_node_info():
            time.sleep(0.01)

    start = _replace_attribute(ray, path, start_and_wait)
    try:
        yield
    finally:
        _replace_attribute(ray, path, start)


@contextlib.contextmanager
def local_ray(gpus: int) -> Iterator[Any]:
    """Start a private Ray that listens on loopback only. Yields the `ray` module."""
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.pop("RAY_JOB_CONFIG_JSON_ENV_VAR", None)  # in a Ray job, it names files that only that cluster has
    ray = _import_ray()
    scratch = _scratch()
    with reaper(scratch) as adopt:
        try:
            # Ray puts the current folder first on its workers' import path.
            with _home(scratch), _current_folder(scratch), _own_signals(), _prompt_registration(ray):
                options = {"object_store_memory": _OBJECT_STORE_BYTES, "include_dashboard": False, **_QUIET}
                ray.init(
                    address="local", num_gpus=gpus, labels={PRIVATE_LABEL: "yes"}, _temp_dir=str(scratch), **options
                )
            adopt()
            yield ray
        finally:
            ray.shutdown()


@contextlib.contextmanager
def joined_ray(address: str) -> Iterator[Any]:
    """Join a cluster of which this machine is a node, with the token in Ray's own variables. Yields `ray`."""
    with contextlib.ExitStack() as stack:
        if node := _node_with_tls(address):
            address = node["--gcs-address"]  # as the head's certificate spells it
            os.environ["RAY_AUTH_MODE"] = "token"
            # Inside the node's own folder, which goes with the node even if this process is killed.
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=node["--temp_dir"]))
            stack.enter_context(using_tls(node["--node_ip_address"], Path(folder)))
        ray = _import_ray()
        try:
            with _current_folder(Path("/")), _own_signals():
                ray.init(address=address, **_QUIET)
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise InputError(f"cannot join the Ray cluster at {address}, from one of its own nodes: {error}") from None
        stack.callback(ray.shutdown)
        yield ray


def _cluster_nodes() -> Iterator[dict[str, str]]:
    """Yield the command-line flags of each Ray node on this machine, but for the private ones of runs."""
    for process in psutil.process_iter(["name", "cmdline"]):
        if process.info["name"] == "raylet":
            flags = dict(word.partition("=")[::2] for word in process.info["cmdline"] or ())
            if "--gcs-address" in flags and PRIVATE_LABEL not in flags.get("--labels", ""):
                yield flags


def _node_with_tls(head: str) -> dict[str, str] | None:
    """The flags of this machine's node in the cluster at `head`, if `ray_node` gave it certificates."""
    host, port = split_address(head)
    ip = socket.gethostbyname(host)
    for flags in _cluster_nodes():
        its_ip, _, its_port = flags["--gcs-address"].rpartition(":")
        # A head also answers on its own machine's loopback.
        same_host = ip == its_ip or (is_loopback(ip) and flags.get("--node_ip_address") == its_ip)
        if same_host and its_port == str(port) and TLS_LABEL in flags.get("--labels", ""):
            return flags
    return None


def is_loopback(ip: str) -> bool:
    try:
        return ipaddress.ip_address(ip).is_loopback
    except ValueError:  # a host's name
        return ip == "localhost"


def find_head() -> str:
    """Resolve `--address auto`: RAY_ADDRESS, which a Ray job is given, or else the head of this machine's Ray node.

    Ray's own search would also find the private Ray of another run, and of several clusters takes any one.
    """
    named = os.environ.get("RAY_ADDRESS", "")
    if ":" in named and "://" not in named:  # it may instead be the URL to which jobs are submitted
        return named
    heads = {flags["--gcs-address"] for flags in _cluster_nodes()}
    if not heads:
        raise InputError(
            "--address auto: RAY_ADDRESS names no HOST:PORT, and no Ray cluster has a node on this machine"
        )
    if len(heads) > 1:
        raise InputError(
            f"--address auto: this machine is in several Ray clusters. Name one: {', '.join(sorted(heads))}"
        )
    return str(heads.pop())


def check_outlasts_job(run: Path) -> None:
    """Refuse a run folder inside the temporary copy of `working_dir` that is a Ray job's current folder."""
    if "/runtime_resources/working_dir_files/" in str(run.resolve()):
        raise InputError(f"{run} is in the Ray job's working_dir, which Ray deletes. Give --out an absolute path")


def split_address(address: str) -> tuple[str, int]:
    """Split HOST:PORT, and check that the port leaves room for a node's other ports."""
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdecimal() and 0 < int(port[:6]) < 2**16 - PORTS):
        raise InputError(f"Ray's address is its head's HOST:PORT, not {address!r}")
    return host, int(port)


def check_head(address: str) -> None:
    """Refuse an address at which nothing listens. Ray itself would keep trying for many minutes."""
    host_and_port = split_address(address)
    try:
        socket.create_connection(host_and_port, timeout=5).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f"no Ray head answers at {address}: {error}") from None


@contextlib.contextmanager
def ray_node(
    head: str, own_ip: str | None, labels: dict[str, str], patience: float, gpus: int
) -> Iterator[Callable[[], bool]]:
    """Run the head, or with `own_ip` a node that joins it. Yields a function that says whether the node is alive.

    The head gives a node up after `patience` seconds of silence. Unless it is on loopback, the cluster uses TLS.
    """
    head_ip, port = split_address(head)
    os.environ["RAY_AUTH_MODE"] = "token"
    if own_ip:
        check_head(head)
        first_port = port + 1  # only the head listens on `port` itself
        options: dict[str, Any] = {"gcs_address": f"{socket.gethostbyname(head_ip)}:{port}"}
    else:
        health = {
            "health_check_period_ms": 1000 * _HEALTH_CHECK_SECONDS,
            "health_check_timeout_ms": 1000 * _HEALTH_CHECK_SECONDS,
            "health_check_failure_threshold": math.ceil(patience / _HEALTH_CHECK_SECONDS),
            "gcs_rpc_server_reconnect_timeout_s": math.ceil(2 * patience),
        }
        first_port = port
        options = {"gcs_server_port": port, "_system_config": health}
    _check_free(own_ip or head_ip, range(first_port, port + 3))
    ip = socket.gethostbyname(own_ip or head_ip)
    scratch = _scratch()
    with reaper(scratch) as adopt, contextlib.ExitStack() as stack:
        has_own_certificates = os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true")
        if not (is_loopback(ip) or has_own_certificates):
            stack.enter_context(using_tls(ip, scratch))
            labels = labels | {TLS_LABEL: "yes"}
        ray = _import_ray()
        parameters = ray._private.parameter.RayParams(
            node_ip_address=ip,
            num_gpus=gpus,
            node_manager_port=port + 1,
            object_manager_port=port + 2,
            min_worker_port=port + 3,
            max_worker_port=port + PORTS - 1,
            labels=labels,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            temp_dir=str(scratch),
            **options,
        )
        home = contextlib.nullcontext() if own_ip else _home(scratch)
        with home, _own_signals():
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
    """Make Ray's temporary folder, which is also the head's home while it starts."""
    # Not TMPDIR, which is often too long for the Unix sockets that Ray puts below it.
    scratch = Path(tempfile.mkdtemp(prefix="repertory", dir=os.environ.get("RAY_TMPDIR", "/tmp")))
    # Without this file in its home, Ray's head asks cloud metadata services which cloud it is in.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    return scratch


@contextlib.contextmanager
def _current_folder(folder: Path) -> Iterator[None]:
    """Work in `folder` meanwhile. A process can start in a folder that its user may not enter, and so not return to."""
    previous = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        try:
            os.chdir(previous)
        except PermissionError:
            os.chdir("/")


@contextlib.contextmanager
def _home(folder: Path) -> Iterator[None]:
    """Set HOME to `folder` for the processes that start meanwhile."""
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


class Offered(NamedTuple):
    cores: int
    gpus: int


def cluster_offers(address: str) -> Offered:
    """What a cluster has in all, for deciding how many runs it holds at once."""
    with joined_ray(address) as ray:
        resources = ray.cluster_resources()
    return Offered(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))
