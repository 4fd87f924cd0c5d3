"""OpenSpiel's MCTS on our own ResNet as frozen TorchScript, with one call of the network for each new position."""

import sys
from functools import lru_cache

import numpy as np
import pyspiel
import torch
from open_spiel.python.algorithms import mcts
from support.timing import rate, report, use_one_core

SIMULATIONS = 32
use_one_core()
torch.set_num_threads(1)
game, network = pyspiel.load_game("connect_four"), torch.jit.load(f"{sys.argv[1]}/resnet.pt")


@lru_cache(4 * SIMULATIONS)
def judge(observation):
    with torch.inference_mode():
        logits, value = network(torch.tensor(observation).view(1, 3, 6, 7).permute(0, 2, 3, 1))
    return logits[0].exp().numpy(), value.item()


class Evaluator(mcts.Evaluator):
    def evaluate(self, state):
        return np.array([1, -1]) * judge(tuple(state.observation_tensor()))[1]

    def prior(self, state):
        moves = state.legal_actions()
        weights = judge(tuple(state.observation_tensor()))[0][moves]
        return list(zip(moves, (weights / weights.sum()).tolist(), strict=True))


bot = mcts.MCTSBot(
    game, 1.25, SIMULATIONS, Evaluator(), child_selection_fn=mcts.SearchNode.puct_value, dirichlet_noise=(0.25, 1.0)
)
states = [game.new_initial_state()]


def move():
    root = bot.mcts_search(states[0])
    states[0].apply_action(root.best_child().action)
    if states[0].is_terminal():
        states[0] = game.new_initial_state()
    return root.explore_count


report({"search resnet": rate(move)})
