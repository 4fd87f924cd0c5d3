"""Five minutes of `apex-atari` on Pong: its updates, its losses and its replay memory per step."""

import argparse
import math
import time
from pathlib import Path

import psutil
from commands import ask, metrics, score_line, start_training

import repertory

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="a folder for the run")
arguments, flags = parser.parse_known_args()

run = arguments.out / "Pong"
began = time.monotonic()
training = start_training("apex-atari", run, "--env", "ALE/Pong-v5", "--minutes", "5", *flags)
marks = []  # the table's size and the server's resident memory, once the server has loaded all its code
for moment in (60, 290):
    time.sleep(began + moment - time.monotonic())
    with repertory.connect(run / "connection.json") as replay:
        server = replay.status()
    marks.append((server["tables"]["steps"]["size"], psutil.Process(server["pid"]).memory_info().rss))
if training.wait():
    raise SystemExit("the run failed")
seconds = time.monotonic() - began

table = ask("status", run)["replay"][0]["tables"]["steps"]
losses = [row["loss"] for row in metrics(run, "learner")]
(size, memory), (later_size, later_memory) = marks
print(f"{sum(loss is not None and math.isfinite(loss) for loss in losses)} of {len(losses)} logged losses are finite")
print(f"{table['bytes'] / table['size']:.0f} B stored per step")
print(f"{(later_memory - memory) / (later_size - size):.0f} B per step of growth in the server's resident memory")
print(score_line(run, seconds))
