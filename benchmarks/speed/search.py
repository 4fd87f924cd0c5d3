"""Simulations per second of Gumbel self-play in Connect Four, on one core, including chunking for replay.

The network loads weights as often as in a run of the preset. There is no cache of evaluations: these games all start
together from the empty board, which would flatter it.
"""

import itertools

import numpy as np
import torch
from support.timing import rate, report, use_one_core
from torch import nn

from actors.chunker import EpisodeChunker
from actors.environments.batched import make_environments
from protocol.devices import prepare_process
from protocol.interfaces.policy import Explore
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings
from repertory.search.game_model import GameModel
from repertory.search.policy import SearchPolicy

SEARCH = {"blocks": 4, "width": 32, "simulations": 32, "rule": "gumbel", "cache_megabytes": 0}


class MLP(nn.Sequential):
    """The same network as in the benchmark of the library that this is compared with."""

    def __init__(self):
        super().__init__(nn.Linear(84, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 8))

    def forward(self, frames):
        outputs = super().forward(frames.flatten(1).float())
        return outputs[:, 1:], outputs[:, 0].tanh()


def stones(frames):
    """The first two planes, which are all that `MLP` sees. Viewed as one uint16, they are copied far faster."""
    return frames.view(np.uint16)[..., :1].copy().view(bool)


class TreeKeepingModel(GameModel):
    """Keeps the latest tree to count its simulations, because a search ends early once its root is solved."""

    def root(self, situation, random):
        self.tree = super().root(situation, random)
        return self.tree


def self_play(algorithm, network, games, preprocess=np.asarray):
    """Simulations per second, with this many games in a batch."""
    run = algorithm.run
    moves_per_weights = run.learner.publish_every * run.learner.batch_size / run.replay.samples_per_insert
    boards = make_environments(run, algorithm.task, games)
    chunker = EpisodeChunker(42)
    boards.reset(np.random.SeedSequence(0))
    explore = Explore(np.random.default_rng(0), np.zeros(games))
    inference = algorithm.inference(network.eval().requires_grad_(False), explore)
    model = TreeKeepingModel(algorithm.task.game, lambda frames: inference(preprocess(frames)))
    policy = SearchPolicy(model, algorithm.task, algorithm.settings, explore)

    turns = itertools.count(1)

    def move():
        if next(turns) % max(1, moves_per_weights // games) == 0:
            network.load_state_dict(network.state_dict())
        decision = policy.act(boards.situation, 0.0)
        chunker.append(boards.step(decision.action) | decision.columns)
        while chunker.full:
            algorithm.record(chunker.take())
        return int(model.tree.games["simulations"].sum())

    with torch.inference_mode():
        return rate(move)


def main() -> None:
    use_one_core()
    prepare_process(1)
    algorithm = build_experiment(read_settings("alphazero-connect-four", {"algorithm": SEARCH})).algorithm()
    resnet = max(self_play(algorithm, algorithm.networks()["network"], games) for games in (64, 256))
    mlp = max(self_play(algorithm, MLP(), games, stones) for games in (256, 512, 1024))
    report({"search resnet": resnet, "search mlp": mlp})


if __name__ == "__main__":
    main()
