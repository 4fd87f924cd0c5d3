"""The manifest of one copy in a mirror, and mirror.json, in which a run folder records its mirror."""

import re
from typing import Annotated

from msgspec import Meta, Struct

FORMAT = 1
RECORD = "mirror.json"
# The only files that enter or leave a mirror. They exclude keys, addresses and logs/, which has users' own prints.
MIRRORED = re.compile(
    r"config\.toml|(spaces|status|provenance)\.json|learner\.log|metrics\.jsonl|episode\.gif"
    r"|tensorboard/events\.[\w.-]+"
    r"|checkpoints(/\w[\w-]*){1,2}"
    r"|replay/(shard-\d+/)?((server|shards?)\.json|tables/\w[\w-]*/(snapshot|\d+\.segment))"
)
# An object's name: the copy for which it was sent, the Unix time in nanoseconds, and the head that sent it.
OBJECT = re.compile(r"([0-9]{1,18})-([0-9]{1,20})-[0-9a-f]{16}")


class Part(Struct, frozen=True, array_like=True):
    """Consecutive bytes of a file, stored as one object that never changes."""

    object: str
    size: Annotated[int, Meta(ge=0)]
    sha256: str


class Manifest(Struct, frozen=True):
    """One whole copy of a run. It is written after all its parts, so it never names one that is missing."""

    format: int
    run: str  # random, and the same in all copies of a run
    head: str  # random, for each launch
    number: int  # one more than that of the copy before
    host: str
    time: float  # the Unix time at which the files were read
    closed: bool  # the launch has ended, so another head need not wait for it
    replay: bool  # whether replay is to be copied
    files: dict[str, list[Part]]


class MirrorRecord(Struct):
    """The contents of mirror.json."""

    format: int
    url: str
    run: str
    replay: bool = False
    heads: list[str] = []  # the launches whose work this folder holds. The last is the present one
    number: int = 0  # of the newest copy that this folder has made, tried to make, or was fetched from
    time: float | None = None  # that of the mirror's newest copy
    problem: str = ""  # why the last attempt failed

    def continues(self, manifest: Manifest) -> bool:
        """Whether this folder holds all that the copy does, so that nothing is lost by replacing it."""
        return manifest.head in self.heads and manifest.number <= self.number


class MirrorStatus(Struct):
    """What `status` says of a run's mirror."""

    url: str
    age: float | None  # seconds since its files were read. None before the first copy
    problem: str = ""
