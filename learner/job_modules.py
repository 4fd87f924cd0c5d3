"""The modules that jobs own, such as a critic or a target network, which are never published to the actors."""

from collections.abc import Mapping

import torch
from torch import nn

from protocol.algorithm import Job
from protocol.experiment import Experiment


def job_modules(jobs: Mapping[str, Job]) -> dict[str, nn.Module]:
    """The modules in the jobs' `state`, each under the name `JOB/KEY`."""
    return {
        f"{job_name}/{key}": part
        for job_name, job in jobs.items()
        for key, part in job.state.items()
        if isinstance(part, nn.Module)
    }


def jobs_on_device(experiment: Experiment, networks: nn.ModuleDict, device: torch.device) -> Mapping[str, Job]:
    """Move `networks` to the device, build the jobs that train them, and move the jobs' own modules there too."""
    jobs = experiment.jobs(networks.to(device))
    for module in job_modules(jobs).values():
        module.to(device)
    return jobs
