"""What a MinAtar preset scores in ten minutes, or in `--steps`. Other flags go to `repertory train`."""

import argparse
from pathlib import Path

from commands import score_line, train

GAMES = ["Breakout", "Asterix", "Freeway", "Seaquest", "SpaceInvaders"]
EVERY_SWITCH = [
    "double=true",
    "dueling=true",
    "n_step=3",
    "prioritized=true",
    "actor_priorities=true",
    "categorical=true",
    "histogram_sigma=0",
    "value_rescaling=false",
    "atoms=51",
    "value_min=0",
    "value_max=25",
    "noisy=true",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="a folder for the runs")
parser.add_argument("--preset", default="rainbow-minatar")
parser.add_argument("--games", nargs="+", choices=GAMES, default=GAMES)
parser.add_argument("--minutes", default="10")
parser.add_argument("--steps", help="a budget in environment steps, in place of the minutes")
parser.add_argument("--every-switch", action="store_true", help="turn on all parts of Rainbow")
arguments, flags = parser.parse_known_args()
flags += (
    ["--set=stop.minutes=0", f"--set=stop.steps={arguments.steps}"]
    if arguments.steps
    else [f"--minutes={arguments.minutes}"]
)
if arguments.every_switch:
    flags += [f"--set=algorithm.{switch}" for switch in EVERY_SWITCH]

for game in arguments.games:
    run = arguments.out / (f"{game}-every-switch" if arguments.every_switch else game)
    seconds = train(arguments.preset, run, "--env", f"MinAtar/{game}-v1", *flags)
    print(f"{run.name}: {score_line(run, seconds)}", flush=True)
