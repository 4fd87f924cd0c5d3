"""Addresses and CURVE keys. Whoever can read one of these files has the access that it grants."""

import random
import socket
from collections.abc import Collection
from pathlib import Path
from typing import Literal

import zmq
from msgspec import Struct

from protocol.errors import InputError
from protocol.formats.files import keep_out_of_git, read_json, write_json

FORMAT = 1
LOOPBACK = "127.0.0.1"


class Access(Struct, frozen=True, omit_defaults=True):
    """What a client needs to connect: the addresses and its keys. It is stored as connection.json or control.json."""

    format: int
    replay: str
    server_key: str
    public_key: str
    secret_key: str
    supervisor: str = ""
    act: str = ""
    weights: str = ""  # a second address of `replay`, for weights
    shards: tuple[str, ...] = ()  # every shard's address, if there are several. The first is `replay`
    undivided: tuple[str, ...] = ()  # the tables that stay whole on the first shard

    @staticmethod
    def read(path: Path) -> "Access":
        access = read_json(path, Access, FORMAT)
        for name in ("server_key", "public_key", "secret_key"):
            if len(getattr(access, name)) != 40:
                raise InputError(f"{path}: {name} must be a CURVE key of 40 characters")
        return access


class KeyPair(Struct, frozen=True):
    public: str
    secret: str

    @staticmethod
    def generate() -> "KeyPair":
        return KeyPair(*(key.decode() for key in zmq.curve_keypair()))


class Meeting(Struct, frozen=True):
    """Where learners on several hosts find each other, and the key pair that they all hold for this one meeting."""

    address: str  # a free HOST:PORT of the first learner's host
    keys: KeyPair


class Keys(Struct, frozen=True):
    """The key pairs of the servers, of ordinary clients and of controlling clients. They are stored as keys.json."""

    format: int
    server: KeyPair
    connection: KeyPair
    control: KeyPair

    @staticmethod
    def of(folder: Path) -> "Keys":
        """The folder's keys, made on first use and kept, so that clients outlive a restart."""
        path = folder / "keys.json"
        keep_out_of_git(folder)
        if not path.exists():
            pairs = [KeyPair.generate() for _ in range(3)]
            write_json(path, Keys(FORMAT, *pairs), mode=0o600)
        return read_json(path, Keys, FORMAT)

    def grant(
        self,
        folder: Path,
        replay: str,
        supervisor: str = "",
        act: str = "",
        weights: str = "",
        shards: tuple[str, ...] = (),
        undivided: tuple[str, ...] = (),
    ) -> None:
        """Write the clients' access files. connection.json comes last, so whoever sees it finds control.json too."""
        for name, pair in (("control", self.control), ("connection", self.connection)):
            keys = (self.server.public, pair.public, pair.secret)
            access = Access(FORMAT, replay, *keys, supervisor, act, weights, shards, undivided)
            write_json(folder / f"{name}.json", access, mode=0o600)


def free_address(
    folder: Path,
    service: Literal["replay", "act", "weights"] | int = "replay",
    host: str = LOOPBACK,
    taken: Collection[str] = (),
) -> str:
    """An address on `host`, other than those `taken`, at which a service or the shard of that number can listen.

    The port in the folder's connection.json is tried first, so that existing clients find a restarted server.
    """
    # Below the ports that the system lends to outgoing connections, so none takes it during a restart.
    ports = random.SystemRandom().sample(range(20_000, 32_000), 100)
    if (folder / "connection.json").exists():
        old = Access.read(folder / "connection.json")
        known = getattr(old, service) if isinstance(service, str) else dict(enumerate(old.shards)).get(service)
        if known:
            ports.insert(0, int(known.rpartition(":")[2]))
    for port in ports:
        try:
            socket.create_server((host, port)).close()
        except OSError:
            continue
        if (address := f"tcp://{host}:{port}") not in taken:
            return address
    raise OSError(f"found no free port on {host} between 20000 and 32000")
