"""The newest weights in memory, which arrive and leave in parts.

The replay server keeps them. On a cluster a relay does too, for the actors of one host, so that they cross the network
once.
"""

from typing import NamedTuple

from protocol.errors import InputError
from protocol.messages import GetWeights, PutWeights, WeightsInfo, WeightsPart
from protocol.transport.access import FORMAT, Access, KeyPair, Keys
from protocol.transport.channel import Channel
from protocol.transport.link import SocketLink
from protocol.transport.listener import Call, Dispatcher, Listener
from protocol.transport.packing import Array
from protocol.transport.peers import Peer
from protocol.transport.routing import relay_address
from protocol.transport.weights import Download, split


class Weights(NamedTuple):
    info: WeightsInfo
    parts: list[Array]  # of a safetensors file


class WeightsStore:
    """Collects the parts of PUT_WEIGHTS, and answers GET_WEIGHTS."""

    def __init__(self) -> None:
        self.newest = Weights(WeightsInfo(), [])
        self._upload: tuple[str, WeightsInfo] | None = None  # the client and the weights that are arriving
        self._uploaded: list[Array] = []
        # What each client is in the middle of fetching. Otherwise a slow one would never finish between publications.
        self._downloads: dict[Peer, Weights] = {}

    @property
    def version(self) -> int:
        return self.newest.info.version

    def collect(self, client: str, request: PutWeights, part: Array) -> list[Array]:
        """Take one part. Returns all the parts if it completes them, and otherwise none."""
        if request.part >= request.parts:
            raise InputError(f"weights in {request.parts} parts have no part {request.part}")
        if request.parts == 1:
            return split(part)
        if request.part == 0:
            self._upload = (client, request.info)
            self._uploaded = []
        if self._upload == (client, request.info) and request.part == len(self._uploaded):
            self._uploaded.append(part)
            if len(self._uploaded) == request.parts:
                parts, self._uploaded = self._uploaded, []
                return parts
        return []

    def get(self, call: Call, request: GetWeights) -> None:
        peer = call.peer
        weights = self._downloads.get(peer, self.newest) if request.part else self.newest
        wanted = weights.info.version == request.version if request.part else self.version > request.newer_than
        if not wanted or request.part >= len(weights.parts):
            call.reply(WeightsPart(WeightsInfo(self.version)))
            return
        if request.part + 1 == len(weights.parts):
            self._forget(peer)
        elif peer.connected:
            self._downloads[peer] = weights
            peer.on_leave[self._forget] = None
        body = WeightsPart(weights.info, request.part, len(weights.parts))
        call.reply(body, {"weights": weights.parts[request.part].data})

    def _forget(self, peer: Peer) -> None:
        self._downloads.pop(peer, None)


class Relay:
    """A cache that asks the replay server for newer weights whenever an actor does. `host` names this host."""

    def __init__(self, access: Access, host: str) -> None:
        # It proves itself with the actors' own key, so the server's secret key never leaves the head.
        own = KeyPair(access.public_key, access.secret_key)
        self._listener = Listener(relay_address(access, host), Keys(FORMAT, own, own, own))
        self._server = Channel(SocketLink(access.weights, access))
        self._store = WeightsStore()
        self._download: Download | None = None
        self._waiting: list[tuple[Call, GetWeights]] = []
        self._dispatch = Dispatcher({GetWeights: self._get}, lambda: (self._server.epoch, self._store.version))

    def step(self, wait: float) -> bool:
        """Take the actors' requests, and answer them once the server has said which weights are the newest."""
        if self._listener.wait(0.0 if self._waiting else wait):
            for peer, frames in self._listener.requests():
                self._dispatch(peer, frames)
        if self._waiting and not self._download:
            self._download = Download(self._server, self._store.version, self._on_weights)
        self._server.poll(wait if self._download else 0.0)
        self._server.check()
        if self._download and self._download.done:
            self._download = None
            for call, request in self._waiting:
                self._store.get(call, request)
            self._waiting = []
        return True

    def _get(self, call: Call, request: GetWeights) -> None:
        if request.part:
            self._store.get(call, request)
        else:
            self._waiting.append((call, request))

    def _on_weights(self, info: WeightsInfo, parts: list[Array]) -> None:
        self._store.newest = Weights(info, parts)

    def close(self) -> None:
        self._listener.close()
        self._server.close()
