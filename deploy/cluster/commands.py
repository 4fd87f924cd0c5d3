"""`repertory cluster up`, `status` and `down`. Each yields lines for the user."""

import ipaddress
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from deploy.cluster.bundle import make_bundle
from deploy.cluster.remote import Remote, shell_line
from deploy.cluster.spec import ClusterSpec
from deploy.ray.places import UNTRUSTED
from protocol.errors import InputError
from protocol.transport.access import LOOPBACK

T = TypeVar("T")
Survey = dict[str, Any]  # the result of `HostAgent.survey`
MAX_PARALLEL_HOSTS = 32
TRUSTED_FLAG = "--trusted-network"


@dataclass(frozen=True)
class Job:
    """The run that `up` is to start."""

    config: str  # a preset's name, or a config file's path
    text: str | None  # the config file's content. None for a preset.
    out: str | None
    flags: list[str]
    mirrored: bool = False  # then it can go on under another head
    extras: tuple[str, ...] = ()  # those that it needs beside the cluster's own


def _address_seen_by_ssh(host: Remote, surveys: dict[Remote, Survey]) -> str:
    """Find a host's address in SSH_CONNECTION, which is: client address, client port, server address, server port."""
    if not host.local:
        connection = surveys[host]["ssh"]
        return str(connection[2]) if len(connection) > 2 else ""
    # This machine is the client of every other host's connection.
    for other, survey in surveys.items():
        if survey["ssh"] and not other.local:
            return str(survey["ssh"][0])
    return LOOPBACK


class Cluster:
    """The hosts of the cluster file at `path`.

    A host that fails is skipped from then on, and reported at the end. Only the head's failure stops `up` at once.
    The head is the first host, until a mirrored run has lost it and another has taken its place.
    """

    def __init__(self, spec: ClusterSpec, path: Path) -> None:
        self._spec = spec
        self._path = path
        self._hosts = [Remote(spec, host) for host in spec.members()]
        self._head = self._hosts[0]
        self._failures: dict[Remote, str] = {}

    def _each(self, work: Callable[[Remote], T], hosts: Sequence[Remote]) -> dict[Remote, T]:
        """Do `work` in parallel on those of `hosts` that have not failed. Returns the results of those that succeed."""
        with ThreadPoolExecutor(MAX_PARALLEL_HOSTS) as pool:
            futures = {host: pool.submit(work, host) for host in hosts if host not in self._failures}
        for host, future in futures.items():
            if isinstance(error := future.exception(), InputError):
                self._failures[host] = str(error)
        return {host: future.result() for host, future in futures.items() if host not in self._failures}

    def _raise_if_head_failed(self) -> None:
        if self._head in self._failures:
            self._raise_failures()

    def _raise_failures(self) -> None:
        if self._failures:
            raise InputError("\n".join(self._failures[host] for host in self._hosts if host in self._failures))

    def _survey(self) -> dict[Remote, Survey]:
        """Survey all hosts, and take for the head the one whose node is."""
        surveys = self._each(lambda host: host.call("survey"), self._hosts)
        if heads := [host for host, survey in surveys.items() if survey["leads"]]:
            # A head that was cut off and has come back has fewer nodes than the one that replaced it.
            tokens = Counter(survey["token"] for survey in surveys.values())
            self._head = max(heads, key=lambda host: (tokens[surveys[host]["token"]], bool(surveys[host]["runs"])))
        return surveys

    @property
    def _others(self) -> list[Remote]:
        return [host for host in self._hosts if host is not self._head]

    def _replace_lost_head(self, surveys: dict[Remote, Survey]) -> Iterator[str]:
        """If the head is lost, the first host that answers takes its place. `up` goes on without those that do not."""
        if self._head in self._failures:
            # A node that still hears its head shows that only this machine has lost sight of it.
            if not surveys or any(survey["node"] and not survey["orphaned"] for survey in surveys.values()):
                return
            self._head = next(iter(surveys))
        if self._head is not self._hosts[0]:
            yield from self._failures.values()
            yield f"{self._head.name} is the head, in place of {self._hosts[0].name}"
            self._hosts = list(surveys)
            self._failures.clear()

    def up(self, job: Job | None) -> Iterator[str]:
        """Install on every host, start the head and then the other nodes, and start `job` unless a run is live."""
        spec = self._spec
        for host in self._hosts[1:]:
            if host.host.learners and not spec.trusted_network:
                raise InputError(f"{host.name} has learners = true. {UNTRUSTED}, set trusted_network = true")
        modules = [self._path.parent / Path(module).expanduser() for module in spec.modules]
        bundle = make_bundle(modules, [*spec.extras, *(job.extras if job else ())])
        surveys = self._survey()
        if job and job.mirrored:
            yield from self._replace_lost_head(surveys)
        self._raise_if_head_failed()
        head = self._head
        # Ray's nodes cannot change their head, and would wait for a lost one for minutes.
        token = surveys[head]["token"] if surveys[head]["leads"] else secrets.token_hex(32)
        orphans = [host for host, survey in surveys.items() if survey["orphaned"] and survey["token"] != token]
        for host in self._each(lambda host: host.call("stop_node"), orphans):
            surveys[host] |= {"node": None, "token": None}
        addresses = self._each(lambda host: self._check(host, surveys), self._hosts)
        self._raise_if_head_failed()
        yield f"Installing on {', '.join(host.name for host in addresses)}"
        self._each(lambda host: host.call("install", **bundle, pip=spec.pip), self._hosts)
        self._raise_if_head_failed()

        head_node = surveys[head]["node"]
        ray = head_node["head"] if head_node else f"{addresses[head]}:{spec.port}"
        for hosts in ([head], self._others):
            started = self._each(lambda host: self._start(host, surveys[host], addresses[host], ray, token), hosts)
            for host, lines in started.items():
                yield from (f"{host.name}: {line}" for line in lines)
            self._raise_if_head_failed()

        runs = surveys[head]["runs"]
        if job and not runs:
            folder = str(Path.cwd()) if head.local else None
            runs = [head.call("train", config=job.config, text=job.text, out=job.out, flags=job.flags, folder=folder)]
        elif job:
            yield "A run is live already, so no other was started. New hosts take their share of its actors."
        yield from self._advice(surveys[head]["command"], runs, ray)
        self._raise_failures()

    def _check(self, host: Remote, surveys: dict[Remote, Survey]) -> str:
        """Check that the host can join the head. Returns the IPv4 address at which the other hosts reach it."""
        own = surveys[host]
        heads = surveys[self._head]
        if own["python"] != heads["python"]:
            raise InputError(
                f"{host.name}: it has Python {own['python']}, and Ray needs the head's {heads['python']}. Set `python`"
            )
        if host is not self._head and heads["node"] and heads["node"]["address"] == LOOPBACK:
            raise InputError(f"{host.name}: the head listens on loopback only. Take the cluster down and up again")
        address = host.host.address or _address_seen_by_ssh(host, surveys)
        if own["node"]:  # a running node keeps the address that it started with
            address = own["node"]["address"]
        try:
            return str(ipaddress.IPv4Address(address))
        except ValueError:
            raise InputError(f"{host.name}: {address!r} is no IPv4 address. Give the host's `address`") from None

    def _start(self, host: Remote, survey: Survey, address: str, ray: str, token: str) -> list[str]:
        """Start the host's node, unless it is up. `ray` is the head's HOST:PORT. Returns lines for the user."""
        if survey["node"]:
            if survey["token"] != token:
                raise InputError(f"{host.name}: its node has another head than this one. Take the cluster down first")
            if host is self._head and (TRUSTED_FLAG in survey["node"].get("flags", ())) != self._spec.trusted_network:
                raise InputError(
                    f"{host.name}: trusted_network has changed since it started. Take the cluster down first"
                )
            return [f"already up at {address}"]
        is_head = host is self._head
        actors = host.host.actors
        if actors is None:
            actors = not is_head or len(self._hosts) == 1
        flags = ["--patience", str(self._spec.patience)] if is_head else ["--join-as", address]
        if is_head and self._spec.trusted_network:
            flags.append(TRUSTED_FLAG)
        if not actors:
            flags.append("--no-actors")
        if host.host.learners is not None:
            flags.append("--learners" if host.host.learners else "--no-learners")
        warnings = host.call("start", token=token, head=ray, address=address, flags=flags)
        return [f"started at {address}", *warnings]

    def _advice(self, command: str, runs: Sequence[str], ray: str) -> Iterator[str]:
        """Yield the commands that the user can paste next. `command` is the path of `repertory` on the head."""
        typed = self._head.typed
        for run in runs:
            yield f"Run:    {run} on {self._head.name}"
            yield f"Watch:  {typed(command, 'logs', run, '--follow')}"
            yield f"Status: {typed(command, 'status', run)}"
            yield f"Scale:  {typed(command, 'scale', run, 'N')}"
            yield f"Stop:   {typed(command, 'stop', run)}"
        if not runs:
            yield f"Train:  {typed(command, 'train', 'PRESET', '--address', ray, '--detach')}"
        yield f"Down:   repertory cluster down {shell_line([str(self._path)])}"

    def status(self) -> Iterator[str]:
        surveys = self._survey()
        for host, survey in surveys.items():
            yield f"{host.name}: up at {survey['node']['address']}" if survey["node"] else f"{host.name}: down"
        if (head := surveys.get(self._head)) and head["node"]:
            yield from self._advice(head["command"], head["runs"], head["node"]["head"])
        self._raise_failures()

    def down(self) -> Iterator[str]:
        """Stop the live runs, then take down the other nodes, and the head last."""
        training = [host for host, survey in self._survey().items() if survey["runs"]]
        unreachable = dict(self._failures)
        for runs in self._each(lambda host: host.call("stop_runs"), training).values():
            yield from (f"Stopped {run}" for run in runs)
        self._failures = unreachable  # a run that cannot be stopped ends with its Ray, and can be resumed
        for hosts in (self._others, [self._head]):
            for host, was_up in self._each(lambda host: host.call("remove"), hosts).items():
                yield f"{host.name}: {'taken down' if was_up else 'was not up'}"
        self._raise_failures()
