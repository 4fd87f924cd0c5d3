"""Compares Repertory with other libraries (peers) on the same work, and writes the table of docs/performance.md.

Each peer is installed in a venv of its own. Every benchmark runs in a network namespace that has only loopback.
"""

import argparse
import json
import operator
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from steps import pong_steps
from timing import MARK

from protocol.tables import Field
from repertory.networks.policy_value import ResNet

HERE = Path(__file__).absolute().parent
TORCH = f"torch=={torch.__version__.partition('+')[0]}"
# The `pip install` calls for each peer. The first package of the last call is the peer itself.
PEERS = {
    "reverb": [["dm-reverb[tensorflow]", "psutil"]],
    "mctx": [["mctx", "jax", "pgx"]],
    "openspiel": [[TORCH], ["open_spiel"]],
    "rllib": [[TORCH], ["ray[rllib]"]],
    "sb3": [[TORCH], ["stable-baselines3", "minatar"]],
}
ROUND = (
    "replay_speed",
    "reverb",
    "search_speed",
    "mctx",
    "openspiel",
    "training_speed",
    "rllib",
    "sb3",
    "replay_limits",
)
# The work, our figure's name, whose figure it is divided by, and the aim for that ratio.
RATIOS = [
    ("Prioritized sampling, 256 items of 25 B (items/s)", "sample 25", "reverb", "≥ 8"),
    ("The same, of 158 B", "sample 158", "reverb", "≥ 8"),
    ("Inserting 25 B steps one at a time (steps/s)", "insert 25", "reverb", "≥ 3"),
    ("The same, of 158 B", "insert 158", "reverb", "≥ 3"),
    ("Sampling 32 stacked Pong transitions (items/s)", "sample pong", "reverb", "≥ 2"),
    ("Priority updates, 256 at a time (items/s)", "update", "reverb", "≥ 1"),
    ("The same, if ours too waits for each answer", "update and wait", "reverb", "≥ 1"),
    ("Connect Four search, 4x32 ResNet (simulations/s)", "search resnet", "mctx", "≥ 1.2"),
    ("The same", "search resnet", "openspiel", "≥ 8"),
    ("The same with a 2x128 MLP", "search mlp", "mctx", "≥ 1.5"),
    ("IMPALA on CartPole (steps/s)", "impala", "rllib", "≥ 5"),
    ("DQN on MinAtar (steps/s)", "dqn", "sb3", "≥ 1.15"),
    ("The same", "dqn", "bare dqn", "≥ 0.9"),
    ("From the command to the first update (s)", "first update", "rllib", "≤ 0.5"),
    ("Sampling from 10 million steps (items/s)", "sample 10M", "sample 1M", "≥ 0.5"),
    ("Memory for each of 10 million steps (B)", "memory 10M", "memory 1M", "≤ 1"),
    ("Recovery of 10 million steps (s)", "recovery 10M", "recovery 1M", "≤ 10"),
]
# Figures that are reported without a ratio: the work, our figure's name, and its aim.
FIGURES = [
    ("Memory for a step of 25 B (B)", "memory 25", "≤ 73"),
    ("For one of 158 B", "memory 158", "≤ 206"),
    ("For one of Pong", "memory pong", "≤ 500"),
    ("Batches of 512 Pong transitions as the learner's tensors (items/s)", "feed", "≥ 25000"),
    ("SAMPLE's latency beside four writers: median (ms)", "latency median", ""),
    ("Its 99th percentile (ms)", "latency p99", ""),
    ("Those writers' inserts (steps/s)", "latency inserts", ""),
]
NAMES = {"reverb": "Reverb", "openspiel": "OpenSpiel", "rllib": "RLlib", "sb3": "Stable-Baselines3", "mctx": "mctx"}
NAMES |= {"bare dqn": "The bare update", **{f"{what} 1M": "1 million" for what in ("sample", "memory", "recovery")}}
Round = dict[str, dict[str, float]]


def install(folder: Path, peer: str) -> str:
    """Install a peer in its venv, unless that is done. Returns its name and version."""
    python, stamp = folder / peer / "bin/python", folder / peer / "version"
    if not stamp.exists():
        subprocess.run([sys.executable, "-m", "venv", folder / peer], check=True)
        for packages in PEERS[peer]:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        name = PEERS[peer][-1][0].partition("[")[0]
        ask = f"import importlib.metadata as m; print({name!r}, m.version({name!r}))"
        stamp.write_bytes(subprocess.check_output([python, "-c", ask]))
    return stamp.read_text().strip()


def prepare_inputs(folder: Path) -> None:
    """Write the Pong frames and the frozen network that the benchmarks share."""
    np.savez(folder / "pong.npz", **pong_steps(5000))
    with warnings.catch_warnings(action="ignore"):
        network = torch.jit.trace(ResNet(Field("float32", (6, 7, 3)), 7, 4, 32).eval(), torch.zeros(1, 6, 7, 3))
        torch.jit.freeze(network).save(folder / "resnet.pt")


def contest(folder: Path, name: str) -> dict[str, float]:
    """Run one peer's script, or one of ours, without network access. Returns its figures."""
    script = (
        [folder / name / "bin/python", HERE / f"peers/with_{name}.py"]
        if name in PEERS
        else [sys.executable, HERE / f"{name}.py"]
    )
    isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        path = os.pathsep.join(filter(None, [str(HERE), "" if name in PEERS else os.environ.get("PYTHONPATH")]))
        variables = {"HOME": home, "PYTHONPATH": path, "COMMAND_START": str(time.time())}
        variables |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        result = subprocess.run(
            [*isolated, *script, folder], env=os.environ | variables, capture_output=True, text=True
        )
    if MARK not in result.stdout:
        sys.exit(f"{name} failed:\n{result.stderr[-3000:]}")
    figures = json.loads(result.stdout.rpartition(MARK)[2].partition("\n")[0])
    print(name, {work: number(figure) for work, figure in figures.items()}, file=sys.stderr, flush=True)
    return figures


def number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def against_aim(values: list[float], aim: str) -> str:
    """Two table cells: the median with its range, and the aim, marked if the median misses it."""
    middle = statistics.median(values)
    met = not aim or {"≥": operator.ge, "≤": operator.le}[aim[0]](middle, float(aim[1:]))
    return f"{number(middle)} ({number(min(values))} to {number(max(values))}) | {aim}{'' if met else ', **missed**'}"


def table(rounds: list[Round]) -> str:
    lines = ["| Work | Repertory | Against | Its figure | Ratio (range) | Aim |", "|---|---|---|---|---|---|"]
    for work, key, other, aim in RATIOS:
        pairs = [(one["ours"][key], one[other][key] if other in PEERS else one["ours"][other]) for one in rounds]
        ours, theirs = (number(statistics.median(side)) for side in zip(*pairs, strict=True))
        lines.append(f"| {work} | {ours} | {NAMES[other]} | {theirs} | {against_aim([a / b for a, b in pairs], aim)} |")
    lines += ["", "| Work | Reverb | Repertory (range) | Aim |", "|---|---|---|---|"]
    for work, key, aim in FIGURES:
        theirs = number(statistics.median(one["reverb"][key] for one in rounds)) if key in rounds[0]["reverb"] else ""
        lines.append(f"| {work} | {theirs} | {against_aim([one['ours'][key] for one in rounds], aim)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the peers' venvs, which are kept, and table.md")
    parser.add_argument("--rounds", type=int, default=3, help="0 only installs")
    parser.add_argument("--only", nargs="+", choices=ROUND, help="print these contestants' figures, and no table")
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    versions = [install(folder, peer) for peer in PEERS if peer in (arguments.only or ROUND)]
    prepare_inputs(folder)
    rounds: list[Round] = [{"ours": {}} for _ in range(arguments.rounds)]
    if rounds and not arguments.only:
        for name in ("training_speed", "rllib"):
            contest(folder, name)  # not counted: it warms the caches that start-up time depends on
    for one in rounds:
        for name in arguments.only or ROUND:
            one.setdefault(name if name in PEERS else "ours", {}).update(contest(folder, name))
    if rounds and not arguments.only:
        text = f"{table(rounds)}\n\nThe peers: {', '.join(versions)}.\n"
        (folder / "table.md").write_text(text, encoding="utf-8")
        print(text)


if __name__ == "__main__":
    main()
