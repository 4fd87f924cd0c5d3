"""How often a Connect Four agent picks an optimal move in solved positions. RUN is trained first, unless it exists.

The positions are a CSV file with `moves`, the columns played as digits from 1 to 7, and `s1` to `s7`, each column's
score under perfect play. Flags that are not listed here go to `repertory train`.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from commands import cost_line, train
from players import run_player

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path)
parser.add_argument("positions", type=Path)
parser.add_argument("--preset", default="alphazero-connect-four")
parser.add_argument("--simulations", type=int, nargs="+", default=[0, 200])
parser.add_argument("--every", type=int, default=1, help="score only every k-th position")
arguments, flags = parser.parse_known_args()
if not arguments.run.exists():
    print(cost_line(arguments.run, train(arguments.preset, arguments.run, *flags)), flush=True)

with arguments.positions.open(newline="") as file:
    rows = list(csv.DictReader(file))
results = np.sign([[float(row[f"s{column}"] or "nan") for column in range(1, 8)] for row in rows])
decisive = np.flatnonzero(np.nanmin(results, axis=1) < np.nanmax(results, axis=1))[:: arguments.every]

for simulations in arguments.simulations:
    game, player = run_player(arguments.run, simulations)
    states = [game.new_state() for _ in decisive]
    for state, index in zip(states, decisive, strict=True):
        for digit in rows[index]["moves"]:
            state.apply_action(int(digit) - 1)
    kept = results[decisive, player(states)] == np.nanmax(results[decisive], axis=1)
    print(f"{simulations} simulations: {kept.mean():.1%} of {len(decisive):,} decisive positions", flush=True)
