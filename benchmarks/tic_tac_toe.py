"""A tic-tac-toe preset against perfect play. Other flags go to `repertory train`."""

import argparse
from pathlib import Path

import numpy as np
from commands import cost_line, train
from players import best_moves, run_player, solve

from actors.evaluation.match import Match

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path, help="a new folder")
parser.add_argument("--preset", default="alphazero-tic-tac-toe")
parser.add_argument("--simulations", type=int, default=16)
arguments, flags = parser.parse_known_args()
print(cost_line(arguments.run, train(arguments.preset, arguments.run, *flags)))

game, agent = run_player(arguments.run, arguments.simulations)
solved, random = {}, np.random.default_rng(0)
solve(game.new_state(), solved)


def perfect(states):
    return [random.choice(best_moves(solved[str(state)][1])) for state in states]


match = Match(game, (agent, perfect), 200, 0, 9, random)
tally, distinct = match.finish(), len({tuple(state.history()) for state in match.states})
print(f"{arguments.simulations} simulations: {tally}, in {distinct} distinct games")

decisive = [(state, values) for state, values in solved.values() if len(set(values.values())) > 1]
moves = run_player(arguments.run, 0)[1]([state for state, _ in decisive])
kept = np.mean([move in best_moves(values) for move, (_, values) in zip(moves, decisive, strict=True)])
print(f"the bare network keeps the result in {kept:.1%} of {len(decisive):,} decisive positions")
