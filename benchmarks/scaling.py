"""How a run scales with its actors and hosts. The environment sleeps, so that a few cores can show it."""

import math
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from support.commands import BENCHMARKS, set_flags
from support.subcommands import run_one_of

import repertory

SLEEPY = "support.cartpoles:Sleepy-v0"
SETTINGS = {
    "actors.count": 1,
    "actors.environments": 4,
    "actors.concurrent": False,  # with a process for each copy, a few actors would fill two cores
    "algorithm.chunk_length": 10,
    "replay.min_size": 100,
    "replay.samples_per_insert": 0,
    "evaluation.episodes": 0,
    "stop.score": math.inf,
    "stop.steps": 0,
}
MEGABYTES = 13
LARGE_WEIGHTS = {
    "algorithm.hidden": [1800, 1800],  # 13.0 MB
    "env.kwargs.seconds": 0.2,
    "actors.environments": 1,
    "replay.min_size": 20,
    "learner.batch_size": 8,
    "learner.publish_every": 100,  # seconds apart, so that no host skips a publication
}
PUBLICATIONS = 5


def steps_per_second(status: Callable[[], dict], seconds: float) -> float:
    before = status()
    time.sleep(seconds)
    after = status()
    return (after["env_steps"] - before["env_steps"]) / (after["seconds"] - before["seconds"])


@contextmanager
def local_run(folder: Path, settings: dict[str, Any]) -> Iterator[Any]:
    run = repertory.train("dqn-cartpole", env=SLEEPY, out=folder, settings=SETTINGS | settings, detach=True)
    try:
        yield run
    finally:
        run.stop()


def scale(run: Any, count: int) -> None:
    """Change the number of actors, and wait until their rate is steady."""
    run.scale(count)
    while sum(actor["rate"] > 0 for actor in run.status()["actors"]) != count:
        if run.status()["state"] == "failed":
            run.wait()  # raises the cause
        time.sleep(0.5)
    time.sleep(5)


def rate_with(run: Any, count: int, seconds: float, by_reports: bool = False) -> float:
    """The steps that replay receives, or `by_reports` those that the actors count, where chunks come seldom."""
    scale(run, count)
    rate = steps_per_second(run.status, 5 if by_reports else seconds)
    if by_reports:
        rate = sum(actor["rate"] for actor in run.status()["actors"])
    print(f"{count} actors: {rate:.0f} steps/s", flush=True)
    return rate


def actors(run: Path, count: int = 8, seconds: float = 20) -> None:
    """Steps per second with one actor and with --count, with steps of 5 ms and no rate limiter. RUN is a new folder."""
    with local_run(run, {}) as live:
        one = rate_with(live, 1, seconds)
        print(f"ratio: {rate_with(live, count, seconds) / one:.2f}")


def auto(
    run: Path,
    count: Annotated[list[int], typer.Option(help="A fixed count to try. Repeat it for several.")] = (2, 4, 8, 16, 24),
    step_seconds: Annotated[float, typer.Option(help="How long each step sleeps.")] = 0.01,
    samples_per_insert: Annotated[float, typer.Option(help="The learner's work for each step.")] = 64,
    auto_seconds: Annotated[float, typer.Option(help="The time that auto gets.")] = 120,
    seconds: Annotated[float, typer.Option(help="Length of each measurement.")] = 20,
) -> None:
    """The rate that `scale auto` reaches from one actor, against the best fixed count's. RUN is a new folder."""
    with local_run(run, {"env.kwargs.seconds": step_seconds, "replay.samples_per_insert": samples_per_insert}) as live:
        scale(live, 1)
        began = live.status()["seconds"]
        live.scale("auto", max=max(count))
        time.sleep(auto_seconds)
        rate = steps_per_second(live.status, seconds)
        time.sleep(auto_seconds)  # any oscillation shows among the changes
        changes = [f"{row['actors']} at {row['seconds'] - began:.0f} s" for row in live.metrics("scale")[1:]]
        print(f"auto: {rate:.0f} steps/s after {auto_seconds:g} s. It chose {', '.join(changes)}", flush=True)
        best = max(rate_with(live, fixed, seconds) for fixed in sorted(count, reverse=True))
        print(f"auto reached {rate / best:.0%} of the best fixed count's rate")


def train_in(lab: Any, settings: dict[str, Any]) -> None:
    flags = set_flags(SETTINGS | settings)
    lab.repertory("train", "dqn-cartpole", f"--env={SLEEPY}", "--address=auto", "--out=run", "--detach", *flags)


def hosts(actors: int = 48, hosts: int = 4, step_seconds: float = 0.05, seconds: float = 60) -> None:
    """Steps per second of one Ray actor and of many, on hosts made of namespaces.

    The last host joins the live run, and must get its share of the actors. It needs root, and 10 GB for 48 actors.
    """
    from ray_lab import RayLab, working

    def measure(lab: RayLab, count: int, used: int) -> float:
        """Wait until `count` actors are spread evenly over `used` hosts, and count the steps that replay receives."""
        even = sorted(len(range(host, count, used)) for host in range(min(used, count)))
        lab.status_when(lambda status: sorted(working(status["actors"]).values()) == even, 1800)
        time.sleep(5)
        rate = steps_per_second(lab.status, seconds)
        print(f"{count} actors, {dict(working(lab.status()['actors']))}: {rate:.1f} steps/s", flush=True)
        return rate

    names = [f"host{number}" for number in range(hosts)]
    settings = {
        "env.kwargs.seconds": step_seconds,
        "algorithm.chunk_length": 4,  # short, so that the steps that replay has received are never far behind
        "replay.samples_per_insert": 1,  # the learner keeps up with little CPU time
    }
    with tempfile.TemporaryDirectory() as folder, RayLab(Path(folder), names) as lab:
        for name in names[:-1]:
            lab.start_node(name)
        train_in(lab, settings)
        one = measure(lab, 1, 1)
        lab.repertory("scale", "run", actors)
        lab.status_when(lambda status: working(status["actors"]).total() == actors, 1800)
        lab.start_node(names[-1])
        joined = time.monotonic()
        lab.status_when(lambda status: working(status["actors"])[names[-1]] >= actors // hosts, 1800)
        print(f"{names[-1]} had its share at work {time.monotonic() - joined:.0f} s after it joined", flush=True)
        many = measure(lab, actors, hosts)
        print(lab.repertory("status", "run"))
        lab.repertory("stop", "run")
        print(f"{many / one / actors:.1%} of {actors} times one actor's rate")
        print(f"packets that left the hosts' network: {lab.stray_packets()}")


def weights(hosts: int = 3) -> None:
    """The bytes that the head sends for each publication of 13 MB, to hosts made of namespaces. It needs root."""
    from ray_lab import RayLab, working

    names = ["head", *(f"host{number}" for number in range(hosts))]
    with tempfile.TemporaryDirectory() as folder, RayLab(Path(folder), names) as lab:

        def sent_once_all_have(version: int) -> tuple[int, int]:
            """The version that all actors have, which is at least `version`, and the bytes that the head has sent."""
            status = lab.status_when(lambda status: min(versions(status)) == max(versions(status)) >= version, 600)
            lines = Path(f"/proc/{lab.hosts['head'].pid}/net/dev").read_text().splitlines()
            return max(versions(status)), next(int(line.split()[9]) for line in lines if "eth0" in line)

        def versions(status: dict) -> list[int]:
            return [role["weights_version"] for role in (*status["actors"], *status["replay"])]

        lab.start_node("head", "--no-actors")
        for name in names[1:]:
            lab.start_node(name)
        train_in(lab, LARGE_WEIGHTS)
        for actors in (hosts, 8 * hosts):
            lab.repertory("scale", "run", actors)
            lab.status_when(
                lambda status, each=actors // hosts: [*working(status["actors"]).values()] == [each] * hosts, 900
            )
            first, before = sent_once_all_have(2)
            last, after = sent_once_all_have(first + PUBLICATIONS)
            megabytes = (after - before) / (last - first) / 1e6
            share = megabytes / hosts / MEGABYTES
            print(f"{actors} actors: {megabytes:.1f} MB a publication, {share:.2f} x {hosts} x {MEGABYTES}", flush=True)
        lab.repertory("stop", "run")


if __name__ == "__main__":
    sys.path.append(str(BENCHMARKS.parent / "tests/support"))  # for ray_lab
    run_one_of(__doc__, actors, auto, hosts, weights)
