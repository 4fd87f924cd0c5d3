"""Decides whether new weights replace `checkpoints/best`, on episodes that had no part in singling them out.

The highest of many noisy scores is mostly luck. So the challenger and the holder play the same fresh seeds.
"""

from dataclasses import dataclass

import numpy as np
from torch import nn

from actors.evaluation.scorers import Rematch, Work, differ
from protocol.formats.checkpoint import Checkpoint, load_into
from protocol.meters import Heartbeat
from protocol.settings import EvaluationSettings

CLEAR_ERRORS = 3.0  # standard errors. More than the usual 2, as the difference is looked at after every round


@dataclass(frozen=True)
class Verdict:
    """The mean scores of both sides, over `episodes` each."""

    challenger: float
    holder: float
    episodes: int


def challenge(
    rematch: Rematch,
    networks: nn.Module,
    best: Checkpoint,
    settings: EvaluationSettings,
    env_steps: int,
    heartbeat: Heartbeat,
    random: np.random.Generator,
) -> Work[Verdict]:
    """Play rounds of `settings.episodes` with the weights in `networks`, and with `best`, until one side clearly leads.

    It also ends at `settings.full_episodes`, or once it has taken the evaluator's share of the run's `env_steps`.
    """
    own = {name: tensor.clone() for name, tensor in networks.state_dict().items()}
    most_work = heartbeat.work + settings.share * env_steps
    ours, theirs = np.zeros(0), np.zeros(0)
    while True:
        seed = int(random.integers(2**62))
        ours = np.append(ours, (yield from rematch(None, settings.episodes, seed)))
        load_into(networks, best.networks, "checkpoints/best")
        theirs = np.append(theirs, (yield from rematch(best.counters.updates, settings.episodes, seed)))
        networks.load_state_dict(own)
        settled = len(ours) > 1 and (np.array_equal(ours, theirs) or differ(ours, theirs, CLEAR_ERRORS))
        if settled or len(ours) >= settings.full_episodes or heartbeat.work >= most_work:
            return Verdict(float(ours.mean()), float(theirs.mean()), len(ours))
