"""The settings of a cluster file, CLUSTER.toml."""

import re
from typing import Annotated

from msgspec import Meta

from deploy.ray.setup import PORTS
from protocol.errors import InputError
from protocol.settings import FORMAT, Section

LOCALHOST = "localhost"
MAX_HOSTS = 1000
_NAME = re.compile(r"(\w[\w.-]*@)?\w[\w.-]*", re.ASCII)


class Host(Section, frozen=True):
    """One entry of `hosts`, written as a table."""

    ssh: Annotated[
        str,
        Meta(description="How to reach the host: `HOST`, `USER@HOST`, an alias in your ssh config, or `localhost`."),
    ]
    address: Annotated[
        str,
        Meta(description="IPv4 address at which the other hosts reach this one. By default, the one that ssh used."),
    ] = ""
    python: Annotated[str, Meta(description="Python interpreter on this host, in place of the cluster's `python`.")] = (
        ""
    )
    actors: Annotated[
        bool | None,
        Meta(
            description="Whether actors run on this host. By default they run on all but the head, or on a lone head."
        ),
    ] = None
    learners: Annotated[
        bool | None,
        Meta(
            description="Whether learners after the first run on this host. By default they do if it has GPUs and the "
            "head has too few."
        ),
    ] = None


class ClusterSpec(Section, frozen=True):
    """The top level of a cluster file."""

    hosts: Annotated[
        list[str | Host],
        Meta(
            min_length=1,
            max_length=MAX_HOSTS,
            description="The hosts, each an ssh name or a table. The first is the head, with the first learner.",
        ),
    ]
    python: Annotated[
        str,
        Meta(description="Python interpreter on the hosts. Default: `python3`, or on `localhost` that of `up`."),
    ] = ""
    folder: Annotated[
        str, Meta(min_length=1, description="Folder on each host for the installation, relative to the home folder.")
    ] = "repertory-cluster"
    port: Annotated[
        int, Meta(ge=1024, le=65_535 - PORTS, description="First of the 1,000 consecutive TCP ports that Ray uses.")
    ] = 16_000
    modules: Annotated[
        tuple[str, ...], Meta(description="Your Python files and packages to copy to each host, relative to this file.")
    ] = ()
    extras: Annotated[
        tuple[str, ...], Meta(description="Repertory's extras to install: `atari`, `minatar`. A mirror's is added.")
    ] = ()
    pip: Annotated[
        tuple[str, ...],
        Meta(description="More arguments for `pip install` on each host, such as packages or an index."),
    ] = ()
    ssh_options: Annotated[tuple[str, ...], Meta(description='More arguments for ssh, such as `["-p", "2222"]`.')] = ()
    patience: Annotated[
        float, Meta(ge=3, le=86_400, description="Seconds that a host may be silent before Ray treats it as lost.")
    ] = 60
    trusted_network: Annotated[
        bool,
        Meta(
            description="Whether you trust everyone who can reach the hosts. Learners span hosts only if so, because "
            "Gloo and NCCL neither authenticate nor encrypt."
        ),
    ] = False
    format: Annotated[int, Meta(description="The version of this file's format.")] = FORMAT

    def members(self) -> list[Host]:
        """Return every host as a `Host`, the head first. Refuses names that are unsafe or repeated."""
        hosts = [Host(ssh=host) if isinstance(host, str) else host for host in self.hosts]
        seen = set()
        for host in hosts:
            # ssh would take a leading dash for an option, and may hand the name to a ProxyCommand's shell.
            if not _NAME.fullmatch(host.ssh):
                raise InputError(f"hosts: {host.ssh!r} is not HOST or USER@HOST. Give a port in ssh_options")
            if host.ssh in seen:
                raise InputError(f"hosts: {host.ssh} is listed twice")
            seen.add(host.ssh)
        return hosts
