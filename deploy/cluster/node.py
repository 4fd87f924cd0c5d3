"""`repertory cluster node`: one host's part of a Ray cluster, for as long as this process lives."""

import os
import time
from pathlib import Path

from deploy.cluster.agent import READY
from deploy.ray_setup import ray_node
from deploy.signals import stop_requests
from protocol.errors import InputError, RunError


def run_node(head: str, own_ip: str | None, actors: bool, patience: float) -> None:
    if not (os.environ.get("RAY_AUTH_TOKEN") or Path(os.environ.get("RAY_AUTH_TOKEN_PATH", "")).is_file()):
        raise InputError("RAY_AUTH_TOKEN_PATH must name a file that holds the cluster's token")
    with stop_requests() as requests, ray_node(head, own_ip, actors, patience) as alive:
        print(f"{READY}, with its head at {head}", flush=True)
        while not requests:
            if not alive():
                raise RunError("Ray has ended: the head is gone, or has given this host up")
            time.sleep(0.2)
