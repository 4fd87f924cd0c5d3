"""What a policy is to the runtime: anything that acts on a batch of environments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from torch import Tensor

from protocol.compiling.compiled import Compiler
from protocol.interfaces.task import Situation
from protocol.transport.packing import Array


@dataclass(frozen=True)
class Explore:
    """One actor's own sources of exploration, which its policy gets."""

    random: np.random.Generator
    rank: Array  # [environments], in [0, 1): how much each one explores, as for Ape-X's ladder of epsilons
    compiler: Compiler | None = None  # with which the runtime speeds up a `TensorPolicy`


@dataclass(frozen=True, slots=True)
class Decision:
    """A policy's actions, with any further values to store beside them, such as their log-probabilities."""

    action: Array  # [environments], or [environments, actions] if they are continuous
    columns: dict[str, Array] = field(default_factory=dict)  # [environments, ...], passed on to `record`


class Policy(Protocol):
    """Acts in a batch of environments. It keeps any recurrent state itself, and resets it where `situation.first`."""

    def act(self, situation: Situation, progress: float) -> Decision: ...


@dataclass(frozen=True)
class Prediction:
    """What a loaded agent's `probabilities` and `value` give. None stands for one that the policy does not have.

    A policy offers them by a method `predict(situation) -> Prediction`, which must leave its recurrent state unchanged.
    """

    probabilities: Tensor | Array | None = None  # [environments, actions], 0 for illegal ones. Heads are concatenated
    value: Tensor | Array | None = None  # [environments], the expected return of whoever acts


@dataclass(frozen=True)
class Opponents:
    """A pool of past policies, which play some seats in a `share` of the games. Their rows are not recorded."""

    policies: Sequence[Policy]
    weights: Callable[[], Array]  # [policies]: how often each should be drawn at present, in any unit
    share: float
