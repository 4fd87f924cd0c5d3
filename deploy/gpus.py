"""Which of this machine's GPUs torch can use."""

import json
import os
import subprocess
import sys
from functools import cache
from typing import NamedTuple

from protocol.devices import gpu_fault, gpus_present

TRIAL_SECONDS = 120


class Gpus(NamedTuple):
    """The result of trying this machine's GPUs in order."""

    usable: int  # how many come before the first that fails, since Ray numbers a node's GPUs from 0
    fault: str  # why that one fails, and the cure. Empty if none does.


@cache
def survey_gpus() -> Gpus:
    """Try the GPUs in a child process, since a CUDA context holds GPU memory for as long as its process lives."""
    if not gpus_present():
        return Gpus(0, "")
    command = [sys.executable, "-P", "-m", "deploy.gpus"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    try:
        trial = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        return Gpus(0, f"a GPU is present, but gave no answer in {TRIAL_SECONDS} s. See what `nvidia-smi` says")
    if trial.returncode:
        printed = trial.stderr.strip()[-500:]
        return Gpus(0, f"a GPU is present, but trying it crashed torch. See what `nvidia-smi` says. {printed}".strip())
    return Gpus(*json.loads(trial.stdout.splitlines()[-1]))


def try_gpus() -> Gpus:
    """Try each GPU in this process, and stop at the first that fails."""
    present = gpus_present()
    for index in range(present):
        if fault := gpu_fault(index):
            return Gpus(index, fault)
    return Gpus(present, "")


if __name__ == "__main__":
    print(json.dumps(try_gpus()))
