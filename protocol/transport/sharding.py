"""The client's side of shards: it deals chunks to them in turn, and gathers each batch from its parts."""

import secrets
from collections.abc import Collection, Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from protocol.messages import AddExperience, Failure, Sample, Sampled, Settle, Updated, UpdateExperience
from protocol.transport import wire
from protocol.transport.link import DirectLink, Link
from protocol.transport.packing import concatenate
from protocol.transport.wire import Frames, Header, Message

# The steps of one request. It yields messages by shard, is sent those shards' replies, and returns the whole reply.
Steps = Generator[Mapping[int, Frames], dict[int, Frames], Frames]


class _OfTable(Struct):
    """The one key of a request's body that decides where it goes."""

    table: str


@dataclass(slots=True)
class _Exchange:
    """A request that involves more than one message."""

    steps: Steps
    turn: Hashable = None  # requests with the same turn, other than None, run one after another
    expected: int = 0  # how many replies its current step needs. 0 until it has started
    replies: dict[int, Frames] = field(default_factory=dict)


class Sharding:
    """Turns one client's requests into messages to shards, under the same ids. `undivided` tables are the first's."""

    def __init__(self, links: Sequence[Link], undivided: Collection[str]) -> None:
        self._links = links
        self._undivided = frozenset(undivided)
        self._exchanges: dict[int, _Exchange] = {}  # by the request's id, oldest first
        self._dealt: dict[int, int] = {}  # where each unanswered chunk went. Only that shard can recognize its retry
        # Clients start at different shards, or those that add once would all fill one. A serial run must repeat.
        self._first_shard = 0 if isinstance(links[0], DirectLink) else secrets.randbelow(len(links))
        self._next_shard: dict[Hashable, int] = {}  # for each table's chunks, and for each pass over sequences
        self._random = np.random.default_rng(0)

    def send(self, header: Header, frames: Frames) -> None:
        message = Message(header, {})
        instruction = header.instruction
        about_items = instruction in (AddExperience.instruction, Sample.instruction, UpdateExperience.instruction)
        if instruction == Settle.instruction:
            for number in message.body(Settle).cancel:
                self._exchanges.pop(number, None)
            self._begin(header, self._settle(frames))
        elif not about_items or (table := message.body(_OfTable).table) in self._undivided:
            self._links[0].send(frames)
        elif instruction == AddExperience.instruction:
            self._deal(header, table, frames)
        elif instruction == UpdateExperience.instruction:
            self._begin(header, self._update(frames))
        elif (request := message.body(Sample)).sequences:
            turn = (table, request.sequences)
            self._begin(header, self._sequences(header, request, turn), turn)
        else:
            self._begin(header, self._sample(header, request))

    def on_reply(self, shard: int, frames: Frames) -> Frames | None:
        """Take one shard's reply. Returns the reply for the client, once that is whole."""
        number = wire.decode_header(frames).id
        exchange = self._exchanges.get(number)
        if exchange is None:
            self._dealt.pop(number, None)
            return frames
        exchange.replies[shard] = frames
        if len(exchange.replies) < exchange.expected:
            return None
        try:
            self._send_step(exchange, exchange.steps.send(exchange.replies))
        except StopIteration as finished:
            del self._exchanges[number]
            self._start_waiting()
            reply: Frames = finished.value
            return reply
        return None

    def reset(self) -> None:
        """Forget the requests under way. Their connections are gone, and the client will send them again."""
        self._exchanges = {}

    def _begin(self, header: Header, steps: Steps, turn: Hashable = None) -> None:
        self._exchanges[header.id] = _Exchange(steps, turn)
        self._start_waiting()

    def _start_waiting(self) -> None:
        turns_taken = set()
        for exchange in self._exchanges.values():
            if not exchange.expected and (exchange.turn is None or exchange.turn not in turns_taken):
                self._send_step(exchange, next(exchange.steps))
            turns_taken.add(exchange.turn)

    def _send_step(self, exchange: _Exchange, messages: Mapping[int, Frames]) -> None:
        exchange.expected = len(messages)
        exchange.replies = {}
        for shard, frames in messages.items():
            self._links[shard].send(frames)

    def _deal(self, header: Header, table: str, frames: Frames) -> None:
        if header.id not in self._dealt:
            shard = self._dealt[header.id] = self._next_shard.get(table, self._first_shard)
            self._next_shard[table] = (shard + 1) % len(self._links)
        header.shards = len(self._links)
        self._links[self._dealt[header.id]].send([wire.encode_header(header), *frames[1:]])

    def _to_all(self, frames: Frames) -> dict[int, Frames]:
        return dict.fromkeys(range(len(self._links)), frames)

    def _settle(self, frames: Frames) -> Steps:
        replies = yield self._to_all(frames)
        return replies[0]

    def _update(self, frames: Frames) -> Steps:
        """Every shard checks the whole update, so all or none refuse it, and applies it to its own items."""
        replies = yield self._to_all(frames)
        if refusal := _refusal(replies):
            return refusal
        messages = [wire.decode(reply) for reply in replies.values()]
        return wire.encode(messages[0].header, Updated(sum(each.body(Updated).ignored for each in messages)), {})

    def _encode(self, header: Header, request: Sample) -> Frames:
        return wire.encode(replace(header, shards=len(self._links)), request, {})

    def _sample(self, header: Header, request: Sample) -> Steps:
        """The first shard admits the batch, divides it and gives its own part. Then the others give theirs."""
        while True:
            replies = yield {0: self._encode(header, request)}
            if refusal := _refusal(replies):
                return refusal
            parts = Message(wire.decode_header(replies[0]), {}).body(Sampled).parts
            if parts:
                asks = {part.shard: replace(request, part=part, timeout=0) for part in parts}
                replies |= yield {shard: self._encode(header, ask) for shard, ask in asks.items()}
            refusal = _refusal(replies)
            if not refusal:
                return self._join([wire.decode(replies[shard]) for shard in sorted(replies)])
            # With id 0, which no request has, so that the channel drops the answers.
            cancel = wire.encode(Header(wire.VERSION, 0, Settle.instruction), Settle(cancel=[header.id]), {})
            for shard in replies:
                self._links[shard].send(cancel)
            if wire.decode(refusal).body(Failure).kind != "timeout":
                return refusal
            # A shard had lost the items of its part meanwhile, so the batch is divided anew.

    def _join(self, parts: list[Message]) -> Frames:
        """One batch from its parts. Unless it is a queue's it is shuffled, so any slice of it is a fair draw too."""
        first = parts[0]
        bodies = [part.body(Sampled) for part in parts]
        least = min((body.least_probability for body in bodies if body.least_probability), default=None)
        filled = [part.arrays for part in parts if part.arrays["ids"].shape[0]]
        count = sum(arrays["ids"].shape[0] for arrays in filled)
        order = np.arange(count) if first.header.lent else self._random.permutation(count)
        joined = {name: concatenate([arrays[name] for arrays in filled], order) for name in filled[0]}
        return wire.encode(first.header, replace(bodies[0], least_probability=least, parts=[]), joined)

    def _sequences(self, header: Header, request: Sample, turn: Hashable) -> Steps:
        """A batch of sequences comes from one shard, whose reply says which to ask next."""
        while True:
            shard = self._next_shard.get(turn, 0)
            replies = yield {shard: self._encode(header, request)}
            if refusal := _refusal(replies):
                return refusal
            body = Message(wire.decode_header(replies[shard]), {}).body(Sampled)
            self._next_shard[turn] = body.next_shard
            if body.sequences:
                return replies[shard]


def _refusal(replies: Mapping[int, Frames]) -> Frames | None:
    return next((reply for reply in replies.values() if wire.decode_header(reply).instruction == "ERROR"), None)
