"""Four minutes of the `alphazero` preset on other games, beside the untrained network. Other flags go to `train`."""

import argparse
from pathlib import Path

import numpy as np
from commands import cost_line, train
from players import optimal_pig, run_player

from actors.evaluation.match import Match, rollout_player

GAMES = {"mancala": "mancala", "breakthrough": "breakthrough(rows=6,columns=6)", "pig": "pig(winscore=20)"}
SIMULATIONS = 100

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="a folder for the runs")
parser.add_argument("--games", nargs="+", choices=GAMES, default=list(GAMES))
arguments, flags = parser.parse_known_args()

for name in arguments.games:
    run = arguments.out / name
    seconds = train("alphazero", run, "--env", f"openspiel:{GAMES[name]}", "--minutes", "4", *flags)
    print(f"{name}: {cost_line(run, seconds)}", flush=True)
    for checkpoint in ("latest", "step-0"):
        game, agent = run_player(run, SIMULATIONS, checkpoint)
        random = np.random.default_rng(0)
        if name == "pig":  # the dice vary the games, and make a win rate noisy
            match = Match(game, (agent, optimal_pig), 2000, 0, 500, random)
        else:
            match = Match(game, (agent, rollout_player(game, SIMULATIONS, random)), 100, 2, 500, random)
        tally = match.finish()
        print(f"  {checkpoint}: {tally}: wins {tally.wins / tally.games:.1%}", flush=True)
