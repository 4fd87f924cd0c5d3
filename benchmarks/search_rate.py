"""Self-play's simulations per second on one core, beside its network's rate alone in each form.

The machine's speed drifts, so all are measured in turn, several times.
"""

import argparse
import copy
import statistics
import time
import warnings

import numpy as np
import torch

from actors.cutter import EpisodeCutter
from actors.environments.factory import make_environments
from protocol.algorithm import Explore
from protocol.devices import prepare_process
from repertory._build import build_algorithm
from repertory._config import parse_changes, read_settings
from repertory.networks import inference
from repertory.search.policy import SearchPolicy
from repertory.search.true_rules import TrueRules

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=8)
parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
arguments = parser.parse_args()

prepare_process(1)
changes = {"algorithm.blocks": 4, "algorithm.width": 32, **parse_changes(arguments.set)}
algorithm = build_algorithm(read_settings("alphazero-connect-four", changes))
run, game = algorithm.run, algorithm.task.game
network = algorithm.networks()["network"].eval().requires_grad_(False)
boards = make_environments(run, algorithm.task, run.actors.environments, run.actors.opening_moves)
boards.reset(np.random.SeedSequence(0))
frames = boards.situation.observation[:, 0]
fast, cutter, evaluated = inference.Inference(network), EpisodeCutter(1000), []
policy = SearchPolicy(
    TrueRules(game, lambda batch: evaluated.append(len(batch)) or fast(batch)),
    game.actions,
    algorithm.settings,
    Explore(np.random.default_rng(0), np.zeros(len(frames))),
)
with warnings.catch_warnings(action="ignore"):
    frozen = torch.jit.freeze(torch.jit.trace(copy.deepcopy(network), torch.from_numpy(frames)))


def self_play() -> int:
    """Counts only the simulations that reached the network."""
    evaluated.clear()
    decision = policy.act(boards.situation, 0.0)
    cutter.append(boards.step(decision.action) | decision.columns)
    while cutter.full:
        algorithm.record(cutter.take())
    return sum(evaluated)


def alone(call, size):
    return lambda: len(call(frames[:size])[1])


forms = {
    "self-play": self_play,
    **{f"torch, batch {size}": alone(lambda batch: network(torch.from_numpy(batch)), size) for size in (64, 256)},
    **{f"frozen, batch {size}": alone(lambda batch: frozen(torch.from_numpy(batch)), size) for size in (64, 256)},
    **{f"onnxruntime, batch {size}": alone(fast, size) for size in (16, 32, 64)},
}


def rate(work, seconds):
    began, done = time.monotonic(), work()
    while time.monotonic() < began + seconds:
        done += work()
    return done / (time.monotonic() - began)


with torch.inference_mode():
    for _ in range(10):  # until the games are at all stages
        self_play()
    for work in forms.values():
        rate(work, 0.2)
    rounds = [{name: rate(work, 0.5) for name, work in forms.items()} for _ in range(arguments.rounds)]
means = {name: statistics.fmean(one[name] for one in rounds) for name in forms}
for name, mean in means.items():
    print(f"{name:<24}{mean:>10,.0f} positions/s")
print(f"self-play has {means.pop('self-play') / max(means.values()):.1%} of the fastest form's rate")
