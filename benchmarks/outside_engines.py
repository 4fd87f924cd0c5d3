"""Trains `alphazero-othello` and `alphazero-go`, and plays Debian's engines. Other flags go to `train`.

A run that is already in the folder is played as it is.
"""

import argparse
from pathlib import Path

from commands import cost_line, metrics, train

import repertory

# For each game: the engine's command, and its levels. The aim is a share of the games won at the first level.
ENGINES = {
    "othello": ("/usr/games/gtp-rhino --level {}", (2, 3), 0.6),
    "go": ("/usr/games/gnugo --mode gtp --chinese-rules --positional-superko --seed 1 --level {}", (1, 10), 0.5),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="a folder for the runs")
parser.add_argument("--games", nargs="+", choices=ENGINES, default=list(ENGINES))
parser.add_argument("--episodes", type=int, default=100)
parser.add_argument("--simulations", type=int, default=400)
arguments, flags = parser.parse_known_args()

for name in arguments.games:
    command, levels, aim = ENGINES[name]
    run = arguments.out / name
    if not run.exists():
        print(f"{name}: {cost_line(run, train(f'alphazero-{name}', run, *flags))}")
    curve = [f"{row['elo']:.0f} ± {row['elo_interval']:.0f}" for row in metrics(run, "evaluation")]
    print(f"{name}: the league's Elo was {', '.join(curve)}. The aim is to win {aim:.0%} at level {levels[0]}")
    for level in levels:
        against = f"gtp:{command.format(level)}"
        result = repertory.evaluate(run, arguments.episodes, against=against, simulations=arguments.simulations)
        line = (
            "wins {win_rate:.0%}: {wins} won ({resigned} by resignation), {draws} drawn, {losses} lost, "
            "in {mean_length:.0f} moves on average; {elo:+.0f} ± {elo_interval:.0f} Elo"
        )
        print(f"  level {level}: {line.format(**result)}", flush=True)
