"""`repertory cluster node`: runs one host's Ray node, for as long as this process lives."""

import time

from deploy.cluster.agent import READY, WARNING
from deploy.ray.setup import ACTORS_LABEL, LEARNERS_LABEL, TRUSTED_LABEL, ray_node
from deploy.ray.tls import cluster_token
from deploy.signals import stop_requests
from protocol.errors import RunError


def run_node(
    head: str, own_ip: str | None, actors: bool, learners: bool | None, patience: float, trusted_network: bool = False
) -> None:
    """Be the head, or with `own_ip` join it, until a signal comes.

    `actors` and `learners` say whether this host takes such roles. If `learners` is None, its GPUs decide.
    With `trusted_network`, a run that starts on this host may put learners on others.
    """
    cluster_token()  # refuses a missing one
    from deploy.gpus import survey_gpus  # it imports torch, which would slow the start of every command

    # Ray's own count includes GPUs that torch cannot use.
    gpus, fault = survey_gpus()
    if fault:
        print(f"{WARNING}this host offers {gpus} GPUs, because {fault}", flush=True)
    labels = {ACTORS_LABEL: "yes" if actors else "no"}
    if learners is not None:
        labels[LEARNERS_LABEL] = "yes" if learners else "no"
    if trusted_network:
        labels[TRUSTED_LABEL] = "yes"
    with stop_requests() as requests, ray_node(head, own_ip, labels, patience, gpus) as alive:
        print(f"{READY}, with its head at {head}", flush=True)
        while not requests:
            if not alive():
                raise RunError("Ray has ended: the head is gone, or has given this host up")
            time.sleep(0.2)
