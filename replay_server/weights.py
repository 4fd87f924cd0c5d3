"""The newest weights in memory, for the replay server and for a relay. They arrive and leave in parts."""

from typing import NamedTuple

from protocol.errors import InputError
from protocol.messages import GetWeights, PutWeights, WeightsInfo, WeightsPart
from protocol.transport.listener import Call
from protocol.transport.packing import Array
from protocol.transport.peers import Peer
from protocol.transport.weights import split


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
