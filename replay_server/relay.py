"""The relay role: it answers GET_WEIGHTS for the actors of one host, so that weights cross the network once."""

from protocol.messages import GetWeights, WeightsInfo
from protocol.transport.access import FORMAT, Access, KeyPair, Keys
from protocol.transport.channel import Channel
from protocol.transport.link import SocketLink
from protocol.transport.listener import Call, Dispatcher, Listener
from protocol.transport.packing import Array
from protocol.transport.routing import relay_address
from protocol.transport.weights import Download
from replay_server.weights import Weights, WeightsStore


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
