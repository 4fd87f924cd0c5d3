"""The modules that jobs own, such as a critic or a target network, which are never published to the actors."""

from collections.abc import Mapping

import torch
from torch import nn
from torch.optim import Optimizer

from protocol.interfaces.experiment import Experiment
from protocol.interfaces.job import Job


def job_modules(jobs: Mapping[str, Job]) -> dict[str, nn.Module]:
    """The modules in the jobs' `state`, each under the name `JOB/KEY`."""
    return {
        f"{job_name}/{key}": part
        for job_name, job in jobs.items()
        for key, part in job.state.items()
        if isinstance(part, nn.Module)
    }


def parameter_names(networks: nn.Module, jobs: Mapping[str, Job]) -> dict[str, list[str]]:
    """The names of each optimizer's parameters, in its own order, under `JOB/KEY/`.

    A parameter that belongs to no module is named by its place.
    """
    names: dict[int, str] = {}
    for prefix, module in {"": networks, **job_modules(jobs)}.items():
        for name, parameter in module.named_parameters(prefix.replace("/", ".")):
            names.setdefault(id(parameter), name)
    result = {}
    for job_name, job in jobs.items():
        for key, part in job.state.items():
            if isinstance(part, Optimizer):
                parameters = [parameter for group in part.param_groups for parameter in group["params"]]
                result[f"{job_name}/{key}/"] = [names.get(id(one), str(index)) for index, one in enumerate(parameters)]
    return result


def jobs_on_device(experiment: Experiment, networks: nn.ModuleDict, device: torch.device) -> Mapping[str, Job]:
    """Move `networks` to the device, build the jobs that train them, and move the jobs' own modules there too."""
    jobs = experiment.jobs(networks.to(device))
    for module in job_modules(jobs).values():
        module.to(device)
    return jobs
