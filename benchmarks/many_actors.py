"""Steps per second of one Ray actor and of many, on hosts made of namespaces, in an environment that sleeps.

The last host joins the live run, and must get its share of the actors. It needs root, and about 10 GB for 48 actors.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from ray_lab import RayLab, working

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--actors", type=int, default=48)
parser.add_argument("--hosts", type=int, default=4, help="All take actors. The first is also the head.")
parser.add_argument("--step-seconds", type=float, default=0.05, help="How long each step sleeps.")
parser.add_argument("--seconds", type=float, default=60, help="Length of each measurement.")
arguments = parser.parse_args()
names = [f"host{number}" for number in range(arguments.hosts)]
settings = {
    "env.kwargs.seconds": arguments.step_seconds,
    "actors.environments": 4,
    "algorithm.chunk_length": 4,  # short, so that the steps that replay has received are never far behind
    "replay.min_size": 100,
    "replay.samples_per_insert": 1,  # the learner keeps up with little CPU time
    "evaluation.episodes": 0,
    "stop.score": "inf",
    "stop.steps": 0,
}


def measure(lab: RayLab, actors: int, hosts: int) -> float:
    """Wait until the actors are spread evenly over that many hosts, and count the steps that replay then receives."""
    even = sorted(len(range(host, actors, hosts)) for host in range(min(hosts, actors)))
    lab.status_when(lambda status: sorted(working(status["actors"]).values()) == even, 1800)
    time.sleep(5)
    before = lab.status()
    time.sleep(arguments.seconds)
    after = lab.status()
    rate = (after["env_steps"] - before["env_steps"]) / (after["seconds"] - before["seconds"])
    print(f"{actors} actors, {dict(working(after['actors']))}: {rate:.1f} steps/s", flush=True)
    return rate


with tempfile.TemporaryDirectory() as folder, RayLab(Path(folder), names) as lab:
    for name in names[:-1]:
        lab.start_node(name)
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    lab.repertory("train", "dqn-cartpole", "--env=sleepy:Sleepy-v0", "--address=auto", "--out=run", "--detach", *flags)
    one = measure(lab, 1, 1)
    lab.repertory("scale", "run", arguments.actors)
    lab.status_when(lambda status: working(status["actors"]).total() == arguments.actors, 1800)
    lab.start_node(names[-1])
    joined = time.monotonic()
    lab.status_when(lambda status: working(status["actors"])[names[-1]] >= arguments.actors // arguments.hosts, 1800)
    print(f"{names[-1]} had its share at work {time.monotonic() - joined:.0f} s after it joined", flush=True)
    many = measure(lab, arguments.actors, arguments.hosts)
    print(lab.repertory("status", "run"))
    lab.repertory("stop", "run")
    print(f"{many / one / arguments.actors:.1%} of {arguments.actors} times one actor's rate")
    print(f"packets that left the hosts' network: {lab.stray_packets()}")
