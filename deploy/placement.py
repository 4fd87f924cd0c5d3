"""Where one launch of a run executes: serially, on a private Ray or on a cluster."""

import socket

from msgspec import Struct
from msgspec.structs import replace

from deploy.ray.setup import check_head, find_head
from protocol.errors import InputError


class Placement(Struct, frozen=True):
    """The flags `--serial`, `--address`, `--bind` and `--profile`. They are not stored, so a resume may differ."""

    serial: bool = False
    cluster: str | None = None  # a Ray head's HOST:PORT, or "auto"
    bind: str | None = None  # the address of this machine at which the run listens
    profile: bool = False

    def checked(self) -> "Placement":
        """Refuse flags that cannot work. Returns a copy in which `bind` is an IP address, and `cluster` not "auto"."""
        if self.cluster is not None:
            if self.serial:
                raise InputError("--serial uses no Ray, so it takes no --address")
            if self.cluster == "auto":
                return replace(self, cluster=find_head()).checked()
            check_head(self.cluster)
        if self.bind is None:
            return self
        try:
            host = socket.gethostbyname(self.bind)
            socket.create_server((host, 0)).close()
        except (OSError, UnicodeError) as error:
            raise InputError(f"--bind {self.bind}: this machine cannot listen there: {error}") from None
        if host == "0.0.0.0":
            raise InputError("--bind takes the one address of this machine that outside actors will connect to")
        return replace(self, bind=host)


LOCAL = Placement()
