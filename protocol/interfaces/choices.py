"""How an algorithm suits a new run to its environment, where the user has left that open."""

from collections.abc import Mapping
from typing import NamedTuple


class Choice(NamedTuple):
    """Values for a new run, by dotted key. The launch logs and stores them, and leaves alone what its user gave."""

    values: Mapping[str, float]
    reason: str  # the start of a sentence, which the log ends with "so this run uses ..."


class Memory(NamedTuple):
    """What the launch found in random play, of what an observation hides and earlier ones show."""

    frames: int  # the stack that shows it: 1 if nothing is hidden, and 0 if it takes the whole episode
    evidence: str  # the start of a sentence
