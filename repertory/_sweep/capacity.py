"""How many of a sweep's runs fit at once, and which GPUs each gets."""

import os
from collections.abc import Sequence

import psutil

from deploy.placement import Placement
from deploy.ray.setup import Offered, cluster_offers
from deploy.roles import ACTOR_BYTES, ANY_GPU, count_gpus
from protocol.process.meters import usable_cores
from protocol.settings import Settings

OTHER_PROCESSES = 4  # of a run on Ray, in memory: the supervisor, the replay server, the evaluator, and Ray itself


def runs_at_once(trials: Sequence[Settings], replay_bytes: int, placement: Placement) -> int:
    """As many runs of the most demanding of `trials` as have cores, memory and GPUs of their own. At least one."""
    here = Offered(usable_cores(), count_gpus())
    cluster = cluster_offers(placement.cluster) if placement.cluster else None
    memory = psutil.virtual_memory().available
    return min(fitting(run, replay_bytes, placement.serial, memory, here, cluster) for run in trials)


def fitting(run: Settings, replay_bytes: int, serial: bool, memory: int, here: Offered, cluster: Offered | None) -> int:
    """`here` and `memory` are this machine's. On a `cluster`, each run keeps its replay and a learner here."""
    actors, learner = run.actors, run.learner
    learners = 1 if serial else learner.count
    if serial:
        cores = max(actors.threads, learner.first_threads)
        processes = 1
    else:
        cores = actors.count * actors.threads + learners * learner.first_threads
        processes = OTHER_PROCESSES + learners + (0 if cluster else actors.count)
    offered = cluster or here
    limits = [
        offered.cores // cores,
        here.cores // learner.first_threads,
        memory // (processes * ACTOR_BYTES + replay_bytes),
    ]
    if offered.gpus and learner.device != "cpu":
        limits.append(offered.gpus // learners if learner.device in ANY_GPU else 1)
    return max(1, min(limits))


def gpu_variables(run: Settings, slot: int, placement: Placement) -> dict[str, str]:
    """The environment variables that give the run in `slot` its own GPUs. A cluster's Ray deals them out itself."""
    gpus = count_gpus()
    names_its_gpu = any(":" in device for device in (run.learner.device, run.actors.device))
    if gpus < 2 or placement.cluster or names_its_gpu:
        return {}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else list(map(str, range(gpus)))
    count = 1 if placement.serial else min(run.learner.count, gpus)
    return {"CUDA_VISIBLE_DEVICES": ",".join(names[(slot * count + rank) % gpus] for rank in range(count))}
