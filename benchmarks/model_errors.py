"""How far a MuZero run's learned model of a two-player board game strays from the rules, by depth of unrolling.

It is unrolled from positions of the bare network's own games: along moves that the network samples, and along random
legal ones, which a search tries too. A value's error is its gap to the network's value of the real position.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from protocol.devices import prepare_process
from protocol.game import OVER
from repertory._api.agent import open_checkpoint

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path)
parser.add_argument("--games", type=int, default=500)
parser.add_argument("--depth", type=int, default=8)
arguments = parser.parse_args()
prepare_process(1)
torch.set_grad_enabled(False)
torch.manual_seed(0)
experiment, networks, _ = open_checkpoint(arguments.run, "latest")
game, model = experiment.algorithm().task.game, networks["model"]


def judge(states):
    """The hidden states, the policy's logits and the values of real positions, and their legal moves."""
    positions = game.inspect(states)
    frames = torch.from_numpy(positions.observation)[:, None]
    return *model.initial(frames), torch.from_numpy(positions.legal(game.actions))


def advance(states, at_random):
    """Play a move in each position. Returns the moves, the new states, and which of those are unfinished."""
    _, logits, _, legal = judge(states)
    moves = torch.multinomial(legal.float() if at_random else logits.where(legal, -torch.inf).softmax(1), 1)[:, 0]
    states = game.play(states, moves.numpy())
    return moves, states, game.inspect(states).mover != OVER


roots, states = [], game.initial(arguments.games)
while len(states):
    roots.append(states)
    _, states, going = advance(states, at_random=False)
    states = states[going]

print("| Moves | Depth | Prior on illegal moves | Decisive ends missed | Ends imagined | Value's error (RMS) |")
print("|---|---|---|---|---|---|")
for at_random in (False, True):
    states = np.concatenate(roots)
    hidden = judge(states)[0]
    for depth in range(1, arguments.depth + 1):
        moves, states, going = advance(states, at_random)
        hidden, logits, value, reward, _ = model.recurrent(hidden, moves)
        decided, paid = game.inspect(states).score != 0, reward.abs().numpy() > 0.5
        states, hidden = states[going], hidden[going]
        _, _, real_value, legal = judge(states)
        illegal = (logits[going].softmax(1) * ~legal).sum(1).mean()
        error = (value[going] - real_value).square().mean().sqrt()
        shares = f"{illegal:.1%} | {1 - paid[decided].mean():.1%} | {paid[going].mean():.1%}"
        print(f"| {'Random' if at_random else 'Its own'} | {depth} | {shares} | {error:.2f} |")
