"""Trains and scores presets with their own settings. Flags that are not listed here go to `repertory train`."""

import argparse
from pathlib import Path

from commands import score_line, train

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="a folder for the runs")
parser.add_argument("presets", nargs="+")
arguments, flags = parser.parse_known_args()

for preset in arguments.presets:
    run = arguments.out / preset
    print(f"{preset}: {score_line(run, train(preset, run, *flags))}", flush=True)
