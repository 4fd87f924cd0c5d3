"""CLUSTER.toml."""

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
    ssh: Annotated[str, Meta(description="`HOST`, `USER@HOST`, an alias of your ssh config, or `localhost`.")]
    address: Annotated[
        str, Meta(description="Its IPv4 address for the other hosts. By default, the one that ssh used.")
    ] = ""
    python: Annotated[str, Meta(description="In place of the cluster's.")] = ""
    actors: Annotated[
        bool | None, Meta(description="Whether it takes actors. By default all do but the first, unless it is alone.")
    ] = None


class ClusterSpec(Section, frozen=True):
    hosts: Annotated[
        list[str | Host],
        Meta(
            min_length=1, max_length=MAX_HOSTS, description="Names or tables. The first is the head, with the learner."
        ),
    ]
    python: Annotated[
        str, Meta(description="The interpreter. `localhost` by default takes the one that runs `up`.")
    ] = ""
    folder: Annotated[str, Meta(min_length=1, description="On each host, for the installation. Relative to home.")] = (
        "repertory-cluster"
    )
    port: Annotated[int, Meta(ge=1024, le=65_535 - PORTS, description="The first of the 1,000 that Ray uses.")] = 16_000
    modules: Annotated[
        tuple[str, ...], Meta(description="Your files and packages to ship. Relative to this file.")
    ] = ()
    extras: Annotated[tuple[str, ...], Meta(description="Of Repertory: `atari`, `minatar`.")] = ()
    pip: Annotated[tuple[str, ...], Meta(description="More arguments for `pip install`: packages, an index.")] = ()
    ssh_options: Annotated[tuple[str, ...], Meta(description='More arguments for ssh, such as `["-p", "2222"]`.')] = ()
    patience: Annotated[float, Meta(ge=3, le=86_400, description="Seconds of silence before Ray gives a host up.")] = 60
    format: Annotated[int, Meta(description="The version of this file's format.")] = FORMAT

    def members(self) -> list[Host]:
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
