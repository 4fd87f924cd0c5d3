"""Compares Repertory with other libraries (peers) on the same work, and writes a Markdown table.

Each peer is installed in a venv of its own. Every benchmark runs in a network namespace that has only loopback.

On CartPole, Repertory and SBX step Gymnasium's vectorised environment, Stable-Baselines3 Python copies, Rejax gymnax's,
which is compiled with its updates, and rl_games EnvPool's. Repertory's journal and keys are on.
"""

import argparse
import statistics
import warnings
from pathlib import Path

import numpy as np
import torch
from support.contests import PEERS, contest, install, number, with_range
from support.steps import pong_steps

from protocol.tables import Field
from repertory.networks.policy_value import ResNet

ROUND = ("replay", "reverb", "cpprb", "search", "mctx", "openspiel", "replay_limits")
ROUND += ("training", "rllib", "sb3", "sbx", "rejax", "rl_games")
# The work, our figure's name, and whose figure it is divided by.
RATIOS = [
    ("Streamed prioritized sampling, 256 items of 25 B (items/s)", "sample 25", "reverb"),
    ("The same, beside a buffer in the sampler's process", "sample 25", "cpprb"),
    ("The same, through plain `sample`", "plain sample", "reverb"),
    ("Streamed items of 158 B", "sample 158", "reverb"),
    ("Inserting 25 B steps one at a time (steps/s)", "insert 25", "reverb"),
    ("The same", "insert 25", "cpprb"),
    ("The same, of 158 B", "insert 158", "reverb"),
    ("Sampling 32 stacked Pong transitions (items/s)", "sample pong", "reverb"),
    ("Priority updates, 256 at a time (items/s)", "update", "reverb"),
    ("The same", "update", "cpprb"),
    ("The same, if ours too waits for each answer", "update and wait", "reverb"),
    ("Connect Four search, 4x32 ResNet (simulations/s)", "search resnet", "mctx"),
    ("The same", "search resnet", "openspiel"),
    ("The same with a 2x128 MLP", "search mlp", "mctx"),
    ("IMPALA on CartPole (steps/s)", "impala", "rllib"),
    ("PPO on CartPole (steps/s)", "ppo", "sb3"),
    ("The same", "ppo", "rllib"),
    ("The same", "ppo", "sbx"),
    ("The same", "ppo", "rejax"),
    ("The same", "ppo", "rl_games"),
    ("The same with 512 copies", "ppo 512", "sbx"),
    ("The same", "ppo 512", "rejax"),
    ("The same", "ppo 512", "rl_games"),
    ("SAC on HalfCheetah, width 128 (steps/s)", "sac 128", "sbx"),
    ("The same at width 256", "sac 256", "sbx"),
    ("From the command to the first update (s)", "first update", "rllib"),
    ("Sampling from 10 million steps (items/s)", "sample 10M", "sample 1M"),
    ("Memory for each of 10 million steps (B)", "memory 10M", "memory 1M"),
    ("Recovery of 10 million steps (s)", "recovery 10M", "recovery 1M"),
]
# Figures that are reported without a ratio: the work, and our figure's name.
FIGURES = [
    ("Memory for a step of 25 B (B)", "memory 25"),
    ("For one of 158 B", "memory 158"),
    ("For one of Pong", "memory pong"),
    ("Batches of 512 Pong transitions as the learner's tensors (items/s)", "feed"),
    ("SAMPLE's latency beside four writers: median (ms)", "latency median"),
    ("Its 99th percentile (ms)", "latency p99"),
    ("Those writers' inserts (steps/s)", "latency inserts"),
]
NAMES = {"reverb": "Reverb", "openspiel": "OpenSpiel", "rllib": "RLlib", "sb3": "Stable-Baselines3"}
NAMES |= {"sbx": "SBX", "rejax": "Rejax"}
NAMES |= {f"{what} 1M": "1 million" for what in ("sample", "memory", "recovery")}
Round = dict[str, dict[str, float]]


def prepare_inputs(folder: Path) -> None:
    """Write the Pong frames and the frozen network that the benchmarks share."""
    np.savez(folder / "pong.npz", **pong_steps(5000))
    with warnings.catch_warnings(action="ignore"):
        network = torch.jit.trace(ResNet(Field("float32", (6, 7, 3)), 7, 4, 32).eval(), torch.zeros(1, 6, 7, 3))
        torch.jit.freeze(network).save(folder / "resnet.pt")


def table(rounds: list[Round]) -> str:
    lines = ["| Work | Repertory | Against | Its figure | Ratio (range) |", "|---|---|---|---|---|"]
    for work, key, other in RATIOS:
        pairs = [(one["ours"][key], one[other][key] if other in PEERS else one["ours"][other]) for one in rounds]
        ours, theirs = (number(statistics.median(side)) for side in zip(*pairs, strict=True))
        ratio = with_range([a / b for a, b in pairs])
        lines.append(f"| {work} | {ours} | {NAMES.get(other, other)} | {theirs} | {ratio} |")
    lines += ["", "| Work | Reverb | Repertory (range) |", "|---|---|---|"]
    for work, key in FIGURES:
        theirs = number(statistics.median(one["reverb"][key] for one in rounds)) if key in rounds[0]["reverb"] else ""
        lines.append(f"| {work} | {theirs} | {with_range([one['ours'][key] for one in rounds])} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the peers' venvs, which are kept, and table.md")
    parser.add_argument("--rounds", type=int, default=3, help="0 only installs")
    parser.add_argument("--only", nargs="+", choices=ROUND, help="print these contestants' figures, and no table")
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    versions = [install(folder, peer) for peer in arguments.only or ROUND if peer in PEERS]
    prepare_inputs(folder)
    rounds: list[Round] = [{"ours": {}} for _ in range(arguments.rounds)]
    if rounds and not arguments.only:
        for name in ("training", "rllib"):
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
