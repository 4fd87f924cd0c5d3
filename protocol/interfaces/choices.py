"""How an algorithm suits a new run to its environment, where the user has left that open."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from protocol.settings import Schedule
from protocol.transport.packing import Array

FEEDBACK = "LastActionAndReward"  # the wrapper that shows an agent its own actions and rewards
Values = Mapping[str, float | Schedule | tuple[str | int, ...]]  # of settings, by dotted key


class Choice(NamedTuple):
    """Values for a new run, by dotted key. The launch logs and stores them, and leaves alone what its user gave."""

    values: Values
    reason: str  # the start of a sentence, which the log ends with "so this run uses ..."


class Memory(NamedTuple):
    """What the launch found in random play, of what an observation hides and earlier ones show."""

    frames: int  # the stack that shows it: 1 if nothing is hidden, and 0 if it takes the whole episode
    evidence: str  # the start of a sentence
    feedback: bool = False  # it shows only together with the agent's own earlier actions and rewards


class Trials(Protocol):
    """What a launch can find out, mostly by random play. None means that the environment or the budget rules it out."""

    def step_seconds(self) -> float:
        """The time of one copy's step, or 0 where the time must decide nothing."""

    def learns_on_gpu(self) -> bool: ...

    def logged_episode_length(self) -> float | None:
        """The mean number of steps in the data set's episodes."""

    def memory(self) -> Memory | None: ...

    def is_continuing(self) -> bool:
        """Whether actions are continuous, only a long time limit ends episodes, and they are alike throughout."""

    def rewards(self, held_steps: int) -> Array | None:
        """Each step's, if there are continuous actions, and those are held for this many steps on average."""
