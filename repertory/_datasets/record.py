"""`repertory dataset record`: plays seeded episodes with a checkpoint, and stores them as a data set."""

from collections.abc import Iterator
from contextlib import closing
from copy import deepcopy
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import iterate
from minari.data_collector import EpisodeBuffer
from msgspec.structs import replace

from actors.environments.building import build_copy
from actors.environments.copies import AnyEnv
from actors.environments.gymnasium_task import adapters
from actors.environments.masks import METHOD, flat_mask
from actors.environments.observations import MASK_KEY
from actors.environments.registry import find_source, find_wrapper, is_atari, make_vector
from actors.environments.space_record import AnySpace
from protocol.devices import prepare_process
from protocol.errors import InputError
from protocol.global_random import seed_global_generators
from protocol.role import seeds
from protocol.settings import EnvSettings
from repertory._api.agent import Agent, open_agent
from repertory._datasets.storage import create_dataset, dataset_path


def record(
    run: Path,
    dataset_id: str,
    episodes: int,
    seed: int = 0,
    checkpoint: str | int = "latest",
    sample: bool = False,
    task: str | None = None,
) -> str:
    """Record `episodes` episodes, which start from the seeds `seed`, `seed + 1` and so on. Returns a line to print."""
    dataset_path(dataset_id)  # refuses a malformed id before the slow steps
    seed_global_generators(seeds(seed, "global"))
    agent = open_agent(run, checkpoint, task=task, sample=sample)
    if not isinstance(agent, Agent) or agent.algorithm.task.outside:
        raise InputError(f"data sets are recorded in Gymnasium environments, and {run} learned in none")
    settings = agent.algorithm.run
    prepare_process(settings.actors.threads)
    torch.manual_seed(seed)
    returns: list[float] = []

    def play_all(env: AnyEnv) -> Iterator[EpisodeBuffer]:
        for index in range(episodes):
            episode = _play(agent, env, seed + index)
            returns.append(sum(episode.rewards))
            yield episode

    description = f"Played in {settings.env.name} by the checkpoint {checkpoint} of the Repertory run {run.name}."
    with closing(_one_environment(settings.env)) as env:
        path = create_dataset(dataset_id, play_all(env), env, settings.algorithm["name"], description)
    return f"Recorded {episodes:,} episodes with a mean return of {np.mean(returns):g} as {dataset_id}, in {path}"


def _play(agent: Agent, env: AnyEnv, seed: int) -> EpisodeBuffer:
    """One episode, which is truncated at `evaluation.max_steps`."""
    run, task = agent.algorithm.run, agent.algorithm.task
    assert task.spaces
    source = task.spaces.reading.masks
    _, action_adapter = adapters(run.env, task.spaces)
    observations, masks, actions, rewards, terminations, truncations = [], [], [], [], [], []
    observation, info = env.reset(seed=seed)
    terminated = truncated = False
    agent.reset()
    while True:
        observations.append(deepcopy(observation))  # an environment may reuse its arrays
        mask = info.get(MASK_KEY) if source == "info" else None
        if source == "method" and not terminated:
            mask = env.get_wrapper_attr(METHOD)()
        masks.append(np.ones(action_adapter.mask_size) if mask is None else flat_mask(mask, action_adapter, MASK_KEY))
        if terminated or truncated:
            break
        action = agent.act(observation, mask)
        actions.append(deepcopy(action))
        observation, reward, terminated, truncated, info = env.step(action)
        truncated = truncated or len(actions) >= run.evaluation.step_limit(
            env.spec.max_episode_steps if env.spec else None
        )
        rewards.append(float(np.asarray(reward).item()))
        terminations.append(bool(terminated))
        truncations.append(bool(truncated))
    return EpisodeBuffer(
        seed=seed,
        observations=_stacked(env.observation_space, observations),
        actions=_stacked(env.action_space, actions),
        rewards=rewards,
        terminations=terminations,
        truncations=truncations,
        infos={MASK_KEY: np.array(masks, np.int8)} if source in ("info", "method") else {},
    )


def _stacked(space: AnySpace, values: list[Any]) -> Any:
    """An episode's values as Minari takes them: in the space's structure, with an axis of time in each part."""
    if isinstance(space, spaces.Dict):
        return {key: _stacked(part, [value[key] for value in values]) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_stacked(part, [value[index] for value in values]) for index, part in enumerate(space.spaces))
    return values if space.shape is None else np.array(values, space.dtype).reshape(-1, *space.shape)


def _one_environment(settings: EnvSettings) -> AnyEnv:
    """A plain environment wherever the run's has that form, so that `gymnasium.make` can replay the episodes."""
    source = find_source(settings.name)
    if is_atari(settings):  # a lost life is no end of the game, as in training
        return _Unbatched(replace(settings, kwargs=settings.kwargs | {"episodic_life": False}))
    if isinstance(source, EnvSpec) and not source.entry_point:
        return _Unbatched(settings)
    return build_copy(settings.name, source, settings.kwargs, [find_wrapper(one) for one in settings.wrappers])


class _Unbatched(gymnasium.Env[Any, Any]):
    """A natively vectorised environment with one copy, as a single environment."""

    def __init__(self, settings: EnvSettings) -> None:
        self._vector = make_vector(settings, 1, 1)
        self.observation_space = self._vector.single_observation_space
        self.action_space = self._vector.single_action_space

    def _single(self, observations: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        observation = next(iter(iterate(self._vector.observation_space, observations)))
        return observation, {MASK_KEY: info[MASK_KEY][0]} if MASK_KEY in info else {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self._single(*self._vector.reset(seed=seed))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observations, reward, terminated, truncated, info = self._vector.step(_stacked(self.action_space, [action]))
        observation, info = self._single(observations, info)
        return observation, reward[0], terminated[0], truncated[0], info

    def close(self) -> None:
        self._vector.close()
