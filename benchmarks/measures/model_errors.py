"""How far a MuZero run's learned model of a two-player board game strays from the rules."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from measures.figure import Figure
from protocol.devices import prepare_process
from protocol.interfaces.game import OVER
from repertory._api.loading import open_checkpoint


@torch.no_grad()
def model_errors(run: Path, depths: list[int], episodes: int = 300) -> Iterator[Figure]:
    """The model's errors at these depths of unrolling, from every position of the bare network's own games.

    It is unrolled along moves that the network samples, and along random legal ones, which a search tries too.
    A value's error is its gap to the network's value of the real position.
    """
    prepare_process(1)
    torch.manual_seed(0)
    experiment, networks, _ = open_checkpoint(run, "latest")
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

    roots, states = [], game.initial(episodes)
    while len(states):
        roots.append(states)
        _, states, going = advance(states, at_random=False)
        states = states[going]

    for at_random in (False, True):
        states = np.concatenate(roots)
        hidden = judge(states)[0]
        for depth in range(1, max(depths) + 1):
            moves, states, going = advance(states, at_random)
            hidden, logits, value, reward, _ = model.recurrent(hidden, moves)
            decided, paid = game.inspect(states).score != 0, reward.abs().numpy() > 0.5
            states, hidden = states[going], hidden[going]
            if depth not in depths:
                continue
            _, _, real_value, legal = judge(states)
            illegal = (logits[going].softmax(1) * ~legal).sum(1).mean()
            error = (value[going] - real_value).square().mean().sqrt()
            where = f"Depth {depth}, {'random' if at_random else 'its own'} moves"
            yield Figure(f"{where}: prior on illegal moves", illegal.item(), ".1%")
            yield Figure(f"{where}: wins missed", 1 - paid[decided].mean(), ".1%")
            yield Figure(f"{where}: ends imagined", paid[going].mean(), ".1%")
            yield Figure(f"{where}: the value's error (RMS)", error.item())
