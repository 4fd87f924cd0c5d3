"""A checkpoint as something that plays. Neither Ray nor a server is started."""

import re
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from actors.environments.factory import make_environments
from actors.environments.observations import FrameStack
from actors.environments.vector import Environments
from actors.evaluation.elo import ratings
from actors.evaluation.episodes import MAX_ENVIRONMENTS, Evaluation
from actors.evaluation.match import Match, Player, decide, policy_player, rollout_player, situation_for
from actors.evaluation.video import Recording, record
from protocol.algorithm import Algorithm, Policy
from protocol.devices import prepare_process
from protocol.errors import InputError
from protocol.experiment import Experiment
from protocol.formats.checkpoint import Checkpoint, Counters, load_into
from protocol.formats.run_folder import RunFolder
from protocol.game import Game, State
from protocol.role import seeds
from protocol.settings import Section
from protocol.task import Situation
from protocol.transport.packing import Array
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings

USUAL_OPPONENT = "mcts:100"


def open_checkpoint(
    run: Path, which: str | int, simulations: int | None = None, changes: Mapping[str, Any] | None = None
) -> tuple[Experiment, nn.ModuleDict, Counters]:
    folder = RunFolder.open(run)
    names = [name for name in ("latest", "best") if folder.checkpoint(name).exists()]
    names += map(str, folder.kept_steps())
    if str(which).removeprefix("step-") not in names:
        raise InputError(f"{run} has no checkpoint {which!r}. It has: {', '.join(names) or 'none yet'}")
    settings, path = read_settings(folder.config, changes), folder.checkpoint(which)
    if simulations is not None and "evaluation_simulations" in settings.algorithm:
        settings = read_settings(folder.config, {**(changes or {}), "algorithm.evaluation_simulations": simulations})
    elif simulations:
        raise InputError(f"{run} has an agent that does not search, so it takes no simulations")
    try:
        checkpoint = Checkpoint.read(path)
    except InputError as error:
        others = ", ".join(name for name in names if folder.checkpoint(name) != path)
        raise InputError(f"{error}. The run's other checkpoints, for --checkpoint: {others or 'none'}") from None
    experiment = build_experiment(settings)
    networks = experiment.networks().eval().requires_grad_(False)
    load_into(networks, checkpoint.networks, path)
    return experiment, networks, checkpoint.counters


def open_policy(
    run: Path, which: str | int, simulations: int | None = None, task: str | None = None
) -> tuple[Algorithm[Section], Policy, Counters]:
    experiment, networks, counters = open_checkpoint(run, which, simulations)
    algorithm = experiment.algorithm(task)
    return algorithm, algorithm.policy(networks, None), counters


class Agent:
    """Plays one environment, greedily."""

    def __init__(self, algorithm: Algorithm[Section], policy: Policy) -> None:
        self._policy = policy
        with closing(Environments(algorithm.run.env, 1)) as environments:
            self._encoder, self._actions = environments.encoder, environments.actions
        self._stack = FrameStack(algorithm.task.history)
        self._first = True

    def reset(self) -> None:
        """Call at each episode's start."""
        self._first = True

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """`observation` and `info["action_mask"]` as the environment gave them. Returns an int, or a Box's array."""
        legal = None if action_mask is None else np.asarray(action_mask)[None] != 0
        if legal is not None and legal.shape != (1, self._actions.count):
            raise InputError(f"action_mask has shape {legal.shape[1:]}, but there are {self._actions.count} actions")
        first = np.array([self._first])
        situation = Situation(self._stack.push(self._encoder.one(observation), first), legal, first)
        self._first = False
        with torch.inference_mode():
            return self._actions.one(self._policy.act(situation, 1.0).action[0])


class BoardAgent:
    """Plays either seat of a board game."""

    def __init__(self, game: Game, policy: Policy) -> None:
        self._game, self._policy = game, policy

    def reset(self) -> None:
        """It keeps nothing between moves, so this call may be left out."""

    def act(self, observation: State) -> int:
        """`observation` is a `pyspiel.State`, or a `GameState` of the user's. It stays as it is."""
        return int(decide(self._game, self._policy, [observation]).action[0])

    def inputs(self, state: State) -> dict[str, Array]:
        """What an exported network takes for this position, as a batch of one."""
        situation = situation_for(self._game, [state])
        assert situation.legal is not None
        return {"observation": situation.observation[:, 0], "legal": situation.legal}


def evaluate(
    run: Path,
    checkpoint: str | int,
    episodes: int,
    seed: int,
    against: str | None = None,
    simulations: int | None = None,
    task: str | None = None,
) -> dict[str, Any]:
    """On episodes that neither the actors nor the run's evaluator have played."""
    experiment, networks, counters = open_checkpoint(run, checkpoint, simulations)
    prepare_process(experiment.run.actors.threads)
    where = {"step": counters.weights.updates, "env_steps": counters.weights.env_steps}
    if task is not None or not experiment.multitask:
        return where | _score(experiment.algorithm(task), networks, episodes, seed, against, simulations)
    results = {
        name: _score(algorithm, networks, episodes, seed, against, simulations)
        for name, algorithm in experiment.algorithms.items()
    }
    return where | {"mean_return": fmean(result["mean_return"] for result in results.values()), "tasks": results}


def record_episode(
    run: Path, checkpoint: str | int, seed: int, simulations: int | None = None, task: str | None = None
) -> Recording:
    """Of the first task, unless another is named."""
    experiment, networks, _ = open_checkpoint(run, checkpoint, simulations)
    prepare_process(experiment.run.actors.threads)
    algorithm = experiment.algorithm(task or experiment.tasks[0].name)
    steps = record(algorithm, algorithm.policy(networks, None), seeds(seed, "eval"))
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return cast(Recording, end.value)


def _score(
    algorithm: Algorithm[Section],
    networks: nn.ModuleDict,
    episodes: int,
    seed: int,
    against: str | None,
    simulations: int | None,
) -> dict[str, Any]:
    settings, game, policy = algorithm.run, algorithm.task.game, algorithm.policy(networks, None)
    if game and game.players == 2:
        against, random = against or USUAL_OPPONENT, np.random.default_rng(seeds(seed, "eval"))
        players = (policy_player(game, policy), _opponent(game, against, simulations, random))
        match = Match(game, players, episodes, settings.evaluation.opening_moves, settings.env.max_moves, random)
        elo, interval = ratings([(("run", 0), ("opponent", 0), match.finish())], ("opponent", 0))["run", 0]
        return match.summary() | {"against": against, "elo": elo, "elo_interval": interval}
    if against:
        raise InputError(f"--against is for games of two players, and the run learned {algorithm.task.name}")
    with closing(make_environments(settings, algorithm.task, min(episodes, MAX_ENVIRONMENTS))) as environments:
        evaluation = Evaluation(environments, policy, settings.evaluation, episodes, seeds(seed, "eval"))
        while not evaluation.done:
            evaluation.step()
    return evaluation.summary()


def _opponent(game: Game, name: str, simulations: int | None, random: np.random.Generator) -> Player:
    if name.startswith("mcts:"):
        if not re.fullmatch(r"mcts:([2-9]|[1-9][0-9]{1,6})", name):
            raise InputError(f"--against mcts:N takes from 2 to 9,999,999 simulations, not {name[5:]!r}")
        return rollout_player(game, int(name[5:]), random)
    algorithm, policy, _ = open_policy(Path(name), "latest", simulations)
    try:
        if algorithm.task.game is None:
            raise InputError(f"it learned {algorithm.task.name}")
        algorithm.task.game.adopt([game.new_state()])
    except InputError as error:
        raise InputError(f"{name} plays another game: {error}") from None
    return policy_player(algorithm.task.game, policy)
