"""`repertory cluster up`, `status` and `down`. Each yields lines for the user."""

import ipaddress
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from deploy.cluster.bundle import shipment
from deploy.cluster.remote import Remote, shell_line
from deploy.cluster.spec import ClusterSpec
from protocol.errors import InputError
from protocol.transport.access import LOOPBACK

T = TypeVar("T")
Survey = dict[str, Any]
AT_ONCE = 32


@dataclass(frozen=True)
class Job:
    config: str
    text: str | None  # of a config file, as opposed to a preset
    out: str | None
    flags: list[str]


class Cluster:
    """A host that fails is named at the end, and does not hold up the others. Only the head is indispensable."""

    def __init__(self, spec: ClusterSpec, path: Path) -> None:
        self._spec, self._path = spec, path
        self._hosts = [Remote(spec, host) for host in spec.members()]
        self._head = self._hosts[0]
        self._failures: dict[Remote, str] = {}

    def _each(self, work: Callable[[Remote], T], hosts: Sequence[Remote]) -> dict[Remote, T]:
        with ThreadPoolExecutor(AT_ONCE) as pool:
            futures = {host: pool.submit(work, host) for host in hosts if host not in self._failures}
        for host, future in futures.items():
            if isinstance(error := future.exception(), InputError):
                self._failures[host] = str(error)
        return {host: future.result() for host, future in futures.items() if host not in self._failures}

    def _raise_failures(self, only_for: Remote | None = None) -> None:
        if self._failures and only_for in (None, *self._failures):
            raise InputError("\n".join(self._failures[host] for host in self._hosts if host in self._failures))

    def up(self, job: Job | None) -> Iterator[str]:
        spec, head = self._spec, self._head
        files = shipment([self._path.parent / Path(module).expanduser() for module in spec.modules], spec.extras)
        surveys = self._each(lambda host: host.call("survey"), self._hosts)
        self._raise_failures(head)
        addresses = self._each(lambda host: self._check(host, surveys), self._hosts)
        self._raise_failures(head)
        yield f"Installing on {', '.join(host.name for host in addresses)}"
        self._each(lambda host: host.call("install", **files, pip=spec.pip), self._hosts)
        self._raise_failures(head)

        ray = surveys[head]["node"]["head"] if surveys[head]["node"] else f"{addresses[head]}:{spec.port}"
        token = surveys[head]["token"] or secrets.token_hex(32)
        for hosts in ([head], self._hosts[1:]):
            started = self._each(lambda host: self._start(host, surveys[host], addresses[host], ray, token), hosts)
            yield from (f"{host.name}: {line}" for host, lines in started.items() for line in lines)
            self._raise_failures(head)

        runs = surveys[head]["runs"]
        if job and not runs:
            runs = [head.call("train", **vars(job), folder=str(Path.cwd()) if head.local else None)]
        elif job:
            yield "A run is live already, so no other was started. New hosts take actors as it is scaled up."
        yield from self._advice(surveys[head]["command"], runs, ray)
        self._raise_failures()

    def _check(self, host: Remote, surveys: dict[Remote, Survey]) -> str:
        """Returns its address."""
        own, heads = surveys[host], surveys[self._head]
        if own["python"] != heads["python"]:
            raise InputError(
                f"{host.name}: it has Python {own['python']}, and Ray needs the head's {heads['python']}. Set `python`"
            )
        if host is not self._head and heads["node"] and heads["node"]["address"] == LOOPBACK:
            raise InputError(f"{host.name}: the head listens on loopback only. Take the cluster down and up again")
        # ssh tells a session both ends of its connection: the client's address first, the server's third.
        ours = [survey["ssh"][0] for other, survey in surveys.items() if survey["ssh"] and not other.local]
        seen = (ours or [LOOPBACK])[0] if host.local else "".join(own["ssh"][2:3])
        address = own["node"]["address"] if own["node"] else host.host.address or seen
        try:
            return str(ipaddress.IPv4Address(address))
        except ValueError:
            raise InputError(f"{host.name}: {address!r} is no IPv4 address. Give the host's `address`") from None

    def _start(self, host: Remote, survey: Survey, address: str, ray: str, token: str) -> list[str]:
        """Returns lines for the user."""
        if survey["node"]:
            if survey["token"] != token:
                raise InputError(f"{host.name}: its node has another head than this one. Take the cluster down first")
            return [f"already up at {address}"]
        is_head = host is self._head
        actors = (not is_head or len(self._hosts) == 1) if host.host.actors is None else host.host.actors
        flags = ["--patience", str(self._spec.patience)] if is_head else ["--join-as", address]
        if not actors:
            flags.append("--no-actors")
        warnings = host.call("start", token=token, head=ray, address=address, flags=flags)
        return [f"started at {address}", *warnings]

    def _advice(self, command: str, runs: Sequence[str], ray: str) -> Iterator[str]:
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
        surveys = self._each(lambda host: host.call("survey"), self._hosts)
        for host, survey in surveys.items():
            yield f"{host.name}: up at {survey['node']['address']}" if survey["node"] else f"{host.name}: down"
        if (head := surveys.get(self._head)) and head["node"]:
            yield from self._advice(head["command"], head["runs"], head["node"]["head"])
        self._raise_failures()

    def down(self) -> Iterator[str]:
        for runs in self._each(lambda host: host.call("stop_runs"), [self._head]).values():
            yield from (f"Stopped {run}" for run in runs)
        self._failures.clear()  # a run that cannot be stopped ends with its Ray, and can be resumed
        for hosts in (self._hosts[1:], [self._head]):
            for host, was_up in self._each(lambda host: host.call("remove"), hosts).items():
                yield f"{host.name}: {'taken down' if was_up else 'was not up'}"
        self._raise_failures()
