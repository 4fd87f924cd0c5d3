"""The messages that bound policy lag: the learner says how far it has read a queue, and actors reserve room in it."""

from typing import Annotated

from msgspec import Meta, Struct

from protocol.messages import Count, Name, Request

Positive = Annotated[int, Meta(ge=1, le=2**32)]


class BoundLag(Request):
    """Lets actors fill `max_lag + 1` batches of a queue, beyond what the newest weights were trained on."""

    instruction = "BOUND_LAG"
    needs_control = True
    table: Name
    batch: Positive  # items that one update takes
    max_lag: Annotated[int, Meta(ge=0, le=2**20)]
    last_id: Annotated[int, Meta(ge=0)] | None = None  # the newest item used. None: all that have left the queue


class Reserve(Request):
    """Asks for room for unrolls that the actor is about to play. It replaces that actor's earlier reservation."""

    instruction = "RESERVE"
    table: Name
    count: Positive
    actor: Count  # its slot


class Reserved(Struct):
    """The reply to RESERVE. It holds for weights at least as new as the version in its header."""

    count: int  # from 1 to the count asked for
