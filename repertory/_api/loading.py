"""Loads a checkpoint as an agent that acts in this process. Neither Ray nor a replay server is started."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from actors.environments.multi_agent.agent_ids import member_playing, playing_as
from actors.evaluation.scoring import exploring
from protocol.errors import InputError
from protocol.formats.checkpoint import Checkpoint, Counters, load_into
from protocol.formats.run_folder import RunFolder
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.experiment import Experiment
from protocol.interfaces.policy import Policy
from protocol.settings import Section
from repertory._api.agent import Agent, BoardAgent
from repertory._launch.build import stored_experiment
from repertory._launch.changes import as_valued, check_unedited
from repertory._launch.stored_run import open_run

if TYPE_CHECKING:
    from repertory._api.openspiel_agent import OpenSpielAgent

# "latest", "best", "finished-N", a kept checkpoint's update count, or None for the run's `default_checkpoint`.
Which = str | int | None


def open_checkpoint(
    run: Path, which: Which, simulations: int | None = None, changes: Mapping[str, Any] | None = None
) -> tuple[Experiment, nn.ModuleDict, Counters]:
    """Load a run's experiment, its networks in evaluation mode, and the checkpoint's counters.

    `simulations` overrides the search budget of evaluation, and `changes` overrides any other settings. If they name
    `env.id`, that environment is tried, and its sets may have other sizes than the run's.
    """
    experiment, networks, checkpoint = _open(run, which, simulations, changes)
    return experiment, networks, checkpoint.counters


def _open(
    run: Path, which: Which, simulations: int | None, changes: Mapping[str, Any] | None = None
) -> tuple[Experiment, nn.ModuleDict, Checkpoint]:
    stored = open_run(run)
    folder = stored.folder
    which = folder.default_checkpoint() if which is None else which
    names = folder.checkpoint_names()
    if str(which).removeprefix("step-") not in names:
        raise InputError(f"{run} has no checkpoint {which!r}. It has: {', '.join(names) or 'none yet'}")
    changes = dict(changes or {})
    path = folder.checkpoint(which)
    if simulations is not None and "evaluation_simulations" in stored.settings().algorithm:
        changes["algorithm.evaluation_simulations"] = simulations
    elif simulations:
        raise InputError(f"{run} has an agent that does not search, so it takes no simulations")
    try:
        checkpoint = Checkpoint.read(path)
    except InputError as error:
        others = ", ".join(name for name in names if folder.checkpoint(name) != path)
        raise InputError(f"{error}. The run's other checkpoints, for --checkpoint: {others or 'none'}") from None
    check_unedited(stored, checkpoint)
    settings = stored.settings(as_valued(stored, checkpoint) | changes)
    experiment = stored_experiment(folder, settings, resizes="env.id" in changes)
    networks = experiment.networks().eval().requires_grad_(False)
    load_into(networks, checkpoint.networks, path)
    return experiment, networks, checkpoint


def samples(run: Path, counters: Counters, algorithm: Algorithm[Section], sample: bool | None = None) -> bool:
    """Whether an agent samples its actions: as `sample` says, or by default if the run found that to be better."""
    if sample is not None:
        return sample
    if counters.sampled is not None:
        return algorithm.task.name in counters.sampled
    return RunFolder.open(run).samples_better(counters.weights.updates, algorithm.task.name)


def open_agent(
    run: Path,
    which: Which,
    simulations: int | None = None,
    task: str | None = None,
    sample: bool | None = None,
    agent: str | int | None = None,
) -> "Agent | BoardAgent | OpenSpielAgent":
    """Load one task's agent. With `sample`, it explores as the run's actors do at its end."""
    experiment, networks, checkpoint = _open(run, which, simulations)
    algorithm = experiment.algorithm(task)
    explore = None
    if samples(run, checkpoint.counters, algorithm, sample):
        # Some policies draw from torch's generator, so that one seeds the other too.
        explore = exploring(int(torch.randint(2**62, ())))
    policies = {name: one.agent_policy(networks, explore, checkpoint.state) for name, one in algorithm.members.items()}
    if algorithm.task.agents:
        return _one_of_several(algorithm, policies, None if agent is None else str(agent))
    if agent is not None:
        raise InputError(f"{run} did not learn several agents, so it takes no `agent`")
    (policy,) = policies.values()
    return BoardAgent(algorithm, policy) if algorithm.task.game else Agent(algorithm, policy)


def _one_of_several(
    algorithm: Algorithm[Section], policies: Mapping[str, Policy], agent: str | None
) -> "Agent | OpenSpielAgent":
    if algorithm.task.has_states:
        from repertory._api.openspiel_agent import OpenSpielAgent

        return OpenSpielAgent(algorithm, policies, agent)
    name = member_playing(algorithm, agent, "agent")
    member = algorithm.members[name]
    return Agent(member, playing_as(policies[name], member.task, agent or ""))
