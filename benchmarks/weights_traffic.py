"""What publishing 13 MB of weights costs.

python benchmarks/weights_traffic.py bytes      what the head of a real run sends to three hosts. It needs root
python benchmarks/weights_traffic.py latency    SAMPLE's latency while three relays fetch each publication
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from steps import small_steps

import repertory
from deploy.shards import open_server, prepare_replay
from protocol.messages import WeightsInfo
from protocol.tables import TableSpec
from protocol.transport.access import LOOPBACK, Access
from protocol.transport.channel import Channel
from protocol.transport.routing import open_link
from protocol.transport.weights import Download, put_weights

MEGABYTES = 13
HOSTS = 3
SETTINGS = {
    "algorithm.hidden": [1800, 1800],  # 13.0 MB
    "algorithm.chunk_length": 10,
    "env.kwargs.seconds": 0.2,
    "actors.environments": 1,
    "actors.reload_every": 2,
    "replay.min_size": 20,
    "replay.samples_per_insert": 0,
    "learner.batch_size": 8,
    "learner.publish_every": 100,  # seconds apart, so that no host skips a publication
    "evaluation.episodes": 0,
    "stop.score": "inf",
    "stop.steps": 0,
}
PUBLICATIONS = 5


def measure_bytes() -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
    from ray_lab import RayLab, working

    names = ["head", *(f"host{number}" for number in range(HOSTS))]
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
        flags = [f"--set={key}={value}" for key, value in SETTINGS.items()]
        lab.repertory(
            "train", "dqn-cartpole", "--env=sleepy:Sleepy-v0", "--address=auto", "--out=run", "--detach", *flags
        )
        for actors in (HOSTS, 8 * HOSTS):
            lab.repertory("scale", "run", actors)
            lab.status_when(
                lambda status, each=actors // HOSTS: [*working(status["actors"]).values()] == [each] * HOSTS, 900
            )
            first, before = sent_once_all_have(2)
            last, after = sent_once_all_have(first + PUBLICATIONS)
            megabytes = (after - before) / (last - first) / 1e6
            share = megabytes / HOSTS / MEGABYTES
            print(f"{actors} actors: {megabytes:.1f} MB a publication, {share:.2f} x {HOSTS} x {MEGABYTES}", flush=True)
        lab.repertory("stop", "run")


def serve(specs: dict[str, TableSpec], folder: Path, access: Access) -> None:
    with closing(open_server(specs, folder, access.replay, 0, access.weights)) as server:
        while True:
            server.step(0.05)


def publish_and_fetch(access: Access) -> None:
    """Once a second. Relays would have processors of their own, so these yield to the server and the sampler."""
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    learner, *relays = (Channel(open_link(access)) for _ in range(1 + HOSTS))
    weights = np.random.default_rng(0).bytes(MEGABYTES * 10**6)
    while True:
        began = time.monotonic()
        learner.wait(put_weights(learner, WeightsInfo(), weights, lambda reply: None).answered)
        downloads = [Download(relay, 0, lambda info, parts: None) for relay in relays]
        for relay, download in zip(relays, downloads, strict=True):
            relay.wait(lambda download=download: download.done)
        time.sleep(max(0.0, began + 1 - time.monotonic()))


def measure_latency(seconds: float = 8, rounds: int = 3) -> None:
    specs = {"steps": TableSpec(100_000, order="priority")}
    processes = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch:
        access = prepare_replay(Path(scratch), specs, 1, LOOPBACK)
        server = processes.Process(target=serve, args=(specs, Path(scratch), access), daemon=True)
        server.start()
        with repertory.connect(Path(scratch, "connection.json")) as replay:
            replay.add("steps", small_steps(100_000, 25))

            def percentile_99() -> float:
                latencies = []
                end = time.monotonic() + seconds
                while (began := time.monotonic()) < end:
                    replay.sample("steps", 256)
                    latencies.append(time.monotonic() - began)
                    time.sleep(0.002)
                return 1e3 * float(np.percentile(latencies, 99))

            replay.sample("steps", 256)
            for _ in range(rounds):
                quiet = percentile_99()
                version = replay.status()["weights_version"]
                publisher = processes.Process(target=publish_and_fetch, args=(access,), daemon=True)
                publisher.start()
                while replay.status()["weights_version"] == version:
                    time.sleep(0.05)
                busy = percentile_99()
                publisher.kill()
                count = replay.status()["weights_version"] - version
                print(f"99th percentile: {quiet:.2f} ms quiet, {busy:.2f} ms over {count} publications", flush=True)
        server.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["bytes", "latency"])
    {"bytes": measure_bytes, "latency": measure_latency}[parser.parse_args().part]()
