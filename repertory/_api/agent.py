"""Loads a checkpoint as an agent that acts in this process. Neither Ray nor a replay server is started."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from actors.environments.gymnasium_task import adapters
from actors.environments.masks import flat_mask
from actors.environments.observations import MASK_KEY, FrameStack
from actors.evaluation.match import decide, situation_for
from protocol.algorithm import Algorithm, Policy
from protocol.errors import InputError
from protocol.experiment import Experiment
from protocol.formats.checkpoint import Checkpoint, Counters, load_into
from protocol.formats.run_folder import RunFolder
from protocol.game import Game, State
from protocol.settings import Section
from protocol.transport.packing import Array
from repertory._launch.build import stored_experiment
from repertory._launch.config import read_settings


def open_checkpoint(
    run: Path, which: str | int, simulations: int | None = None, changes: Mapping[str, Any] | None = None
) -> tuple[Experiment, nn.ModuleDict, Counters]:
    """Load a run's experiment, its networks in evaluation mode, and the checkpoint's counters.

    `which` is "latest", "best" or a kept checkpoint's update count. `simulations` overrides the search budget of
    evaluation, and `changes` overrides any other settings.
    """
    folder = RunFolder.open(run)
    names = [name for name in ("latest", "best") if folder.checkpoint(name).exists()]
    names += map(str, folder.kept_steps())
    if str(which).removeprefix("step-") not in names:
        raise InputError(f"{run} has no checkpoint {which!r}. It has: {', '.join(names) or 'none yet'}")
    settings = read_settings(folder.config, changes)
    path = folder.checkpoint(which)
    if simulations is not None and "evaluation_simulations" in settings.algorithm:
        settings = read_settings(folder.config, {**(changes or {}), "algorithm.evaluation_simulations": simulations})
    elif simulations:
        raise InputError(f"{run} has an agent that does not search, so it takes no simulations")
    try:
        checkpoint = Checkpoint.read(path)
    except InputError as error:
        others = ", ".join(name for name in names if folder.checkpoint(name) != path)
        raise InputError(f"{error}. The run's other checkpoints, for --checkpoint: {others or 'none'}") from None
    experiment = stored_experiment(folder, settings)
    networks = experiment.networks().eval().requires_grad_(False)
    load_into(networks, checkpoint.networks, path)
    return experiment, networks, checkpoint.counters


def open_policy(
    run: Path, which: str | int, simulations: int | None = None, task: str | None = None
) -> tuple[Algorithm[Section], Policy, Counters]:
    """Load one task's algorithm, its evaluation policy, and the checkpoint's counters."""
    experiment, networks, counters = open_checkpoint(run, which, simulations)
    algorithm = experiment.algorithm(task)
    return algorithm, algorithm.policy(networks, None), counters


class Agent:
    """A trained policy for one Gymnasium environment. It acts without exploration."""

    def __init__(self, algorithm: Algorithm[Section], policy: Policy) -> None:
        self._policy = policy
        spaces = algorithm.task.spaces
        assert spaces
        self._observations, self._actions = adapters(algorithm.run.env, spaces)
        self._mask_in_observation = spaces.reading.masks == "observation"
        self._stack = FrameStack(algorithm.task.history)
        self._first = True

    def reset(self) -> None:
        """Clear the frame stack and any recurrent state. Call this at the start of each episode."""
        self._first = True

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """Choose an action, in the form that the environment takes.

        Pass `observation` as the environment gave it, and as `action_mask` its `info["action_mask"]` or
        `action_masks()`. A mask inside the observation is found there.
        """
        frames = self._observations.one(observation)
        if action_mask is None and self._mask_in_observation:
            action_mask = observation[MASK_KEY]
        legal = None
        if action_mask is not None:
            legal = self._actions.legal(flat_mask(action_mask, self._actions, "action_mask")[None])
        situation = self._stack.push(frames, legal, np.array([self._first]))
        self._first = False
        with torch.inference_mode():
            return self._actions.one(self._policy.act(situation, 1.0).action[0])


class BoardAgent:
    """A trained policy for a board game. It can play either side."""

    def __init__(self, game: Game, policy: Policy) -> None:
        self._game = game
        self._policy = policy

    def reset(self) -> None:
        """Do nothing: the agent keeps no state between moves, so this call may be left out."""

    def act(self, observation: State) -> int:
        """Choose a move in a `pyspiel.State` or a user's `GameState`, which is left unchanged."""
        return int(decide(self._game, self._policy, [observation]).action[0])

    def inputs(self, state: State) -> dict[str, Array]:
        """The inputs that an exported network takes for this position, as a batch of one."""
        situation = situation_for(self._game, [state])
        assert situation.legal is not None
        return {"observation": situation.observation[:, 0], "legal": situation.legal}
