"""Sends and fetches weights in parts, so that no network is too large for a message."""

from collections.abc import Callable

import numpy as np

from protocol.messages import GetWeights, PutWeights, WeightsInfo, WeightsPart
from protocol.transport.channel import Channel, Ticket
from protocol.transport.packing import Array, unpack
from protocol.transport.wire import Message

PART_BYTES = 16 * 2**20
PARTS_IN_FLIGHT = 4


def split(weights: Array) -> list[Array]:
    """Cut the bytes of a safetensors file into nearly equal parts of at most PART_BYTES, without a copy."""
    return np.array_split(weights, max(1, -(-len(weights) // PART_BYTES)))


def put_weights(channel: Channel, info: WeightsInfo, data: bytes, on_reply: Callable[[Message], None]) -> Ticket:
    """Send a safetensors file. `on_reply` and the ticket belong to its last part, whose reply has its version."""
    parts = split(np.frombuffer(data, np.uint8))
    for index, part in enumerate(parts[:-1]):
        channel.send(PutWeights(info, index, len(parts)), {"weights": part.data})
    return channel.send(PutWeights(info, len(parts) - 1, len(parts)), {"weights": parts[-1].data}, on_reply)


class Download:
    """Fetches the newest weights, as the channel is polled. `on_weights` gets their parts, if there are newer ones."""

    def __init__(
        self, channel: Channel, newer_than: int, on_weights: Callable[[WeightsInfo, list[Array]], None]
    ) -> None:
        self.done = False
        self._channel = channel
        self._on_weights = on_weights
        self._parts: dict[int, Array] = {}
        self._asked = 1
        channel.send(GetWeights(newer_than), on_reply=self._on_part)

    def _on_part(self, reply: Message) -> None:
        if self.done or "weights" not in reply.arrays:  # none are newer, or a restart has lost the rest of these
            self.done = True
            self._parts = {}
            return
        body = reply.body(WeightsPart)
        self._parts[body.part] = unpack(reply.arrays["weights"])
        while self._asked < min(body.parts, len(self._parts) + PARTS_IN_FLIGHT):
            self._asked += 1
            self._channel.send(GetWeights(part=self._asked - 1, version=body.info.version), on_reply=self._on_part)
        if len(self._parts) == body.parts:
            self.done = True
            self._on_weights(body.info, [self._parts.pop(index) for index in range(body.parts)])
