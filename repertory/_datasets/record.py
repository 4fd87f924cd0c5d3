"""`repertory dataset record`: plays seeded episodes with a checkpoint, and stores them as a data set."""

from collections.abc import Iterator
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import iterate
from minari.data_collector import EpisodeBuffer

from actors.environments.contract import AnyEnv
from actors.environments.masks import METHOD, MaskReader, batch_method, unbatch
from actors.environments.native import AnyVectorEnv, checked_reset, checked_step, native_vector
from actors.environments.one_copy import copy_builder
from actors.environments.registry import find_source, is_atari
from actors.environments.spaces.actions import Actions
from actors.environments.spaces.comparison import check_spaces
from actors.environments.spaces.observations import MASK_KEY, Observations
from actors.environments.spaces.records import AnySpace, Keys, leaves, name_of, nested, part_at
from actors.environments.trial import adapters
from protocol.devices import prepare_process
from protocol.errors import InputError
from protocol.formats.spaces import Reading
from protocol.global_random import seed_global_generators
from protocol.role import seeds
from protocol.settings import EnvSettings
from protocol.transport.packing import Array
from repertory._api.agent import Agent, open_agent
from repertory._datasets.layout import stored_key, stored_space, to_stored
from repertory._datasets.storage import dataset_path
from repertory._datasets.writing import create_dataset


def record(
    run: Path,
    dataset_id: str,
    episodes: int,
    seed: int = 0,
    checkpoint: str | int = "latest",
    sample: bool | None = None,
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

    def play_all(env: AnyEnv, observation_space: AnySpace, action_space: AnySpace) -> Iterator[EpisodeBuffer]:
        for index in range(episodes):
            episode = _play(agent, env, seed + index)
            returns.append(sum(episode.rewards))
            observations = to_stored(observation_space, episode.observations)
            yield replace(episode, observations=observations, actions=to_stored(action_space, episode.actions))

    description = f"Played in {settings.env.name} by the checkpoint {checkpoint} of the Repertory run {run.name}."
    trained = agent.algorithm.task.spaces
    assert trained
    with closing(_one_environment(settings.env, trained.reading)) as env:
        check_spaces(settings.env, env.observation_space, env.action_space, trained)
        left_out = Observations(env.observation_space, settings.env, trained.reading).left_out
        example = env.reset(seed=seed)[0] if left_out else None
        stored = (
            stored_space("observation", env.observation_space, example, left_out),
            stored_space("action", env.action_space),
        )
        metadata = {"algorithm_name": settings.algorithm["name"], "description": description}
        path = create_dataset(dataset_id, play_all(env, *stored), *stored, env.spec, metadata)
    return f"Recorded {episodes:,} episodes with a mean return of {np.mean(returns):g} as {dataset_id}, in {path}"


def _play(agent: Agent, env: AnyEnv, seed: int) -> EpisodeBuffer:
    """One episode, which is truncated where an evaluation would cut it off."""
    run, task = agent.algorithm.run, agent.algorithm.task
    assert task.spaces
    source = task.spaces.reading.masks
    _, action_adapter = adapters(run.env, task.spaces)
    reader = MaskReader(task.name, action_adapter)
    reader.follow(env.observation_space, env.action_space, task.spaces.reading)
    observations, masks, actions, rewards, terminations, truncations = [], [], [], [], [], []
    observation, info = env.reset(seed=seed)
    terminated = truncated = False
    agent.reset()
    while True:
        observations.append(deepcopy(observation))  # an environment may reuse its arrays
        mask = info.get(MASK_KEY) if source == "info" else None
        if source == "method" and not terminated:
            mask = env.get_wrapper_attr(METHOD)()
        masks.append(reader.flat([mask], MASK_KEY)[0])
        if terminated or truncated:
            break
        action = agent.act(observation, masks[-1] if source in ("info", "method") else None)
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
        infos={MASK_KEY: _by_name(np.array(masks, np.int8), action_adapter)} if source in ("info", "method") else {},
    )


def _by_name(masks: Array, actions: Actions) -> Any:
    """An episode's flat masks, nested as the action is if it has a Dict, since Minari does not keep a Dict's order."""
    columns = actions.mask_columns
    parts = [keys for keys, _ in leaves(actions.space) if name_of("action", keys) in columns]
    if len(parts) == 1 or not any(isinstance(key, str) for keys in parts for key in keys):
        return masks
    by_key: dict[str, Any] = {}
    for keys in parts:
        inner = by_key
        for key in keys[:-1]:
            inner = inner.setdefault(stored_key(key), {})
        inner[stored_key(keys[-1])] = masks[:, columns[name_of("action", keys)]]
    return by_key


def _stacked(space: AnySpace, values: list[Any]) -> Any:
    """An episode's values as Minari takes them: in the space's structure, with an axis of time in each part."""

    def column(keys: Keys, part: AnySpace) -> Any:
        own = [part_at(value, keys) for value in values]
        return own if part.shape is None else np.array(own, part.dtype).reshape(-1, *part.shape)

    return nested(space, column)


def _one_environment(settings: EnvSettings, reading: Reading) -> AnyEnv:
    """A plain environment wherever the run's has that form, so that `gymnasium.make` can replay the episodes."""
    source = find_source(settings.name)
    needs_vector = is_atari(settings) or (isinstance(source, EnvSpec) and not source.entry_point)
    if needs_vector and (vector := native_vector(settings, 1, 1, reading)):
        return _Unbatched(settings.name, vector)
    return copy_builder(settings, reading)()


class _Unbatched(gymnasium.Env[Any, Any]):
    """A natively vectorised environment with one copy, as a single environment."""

    def __init__(self, name: str, vector: AnyVectorEnv) -> None:
        self._name = name
        self._vector = vector
        self._masks = batch_method(vector)
        self.observation_space = self._vector.single_observation_space
        self.action_space = self._vector.single_action_space

    def action_masks(self) -> Any:
        return self._masks(np.zeros(1, np.bool_))[0] if self._masks else None

    def _single(self, observations: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        observation = next(iter(iterate(self._vector.observation_space, observations)))
        return observation, {MASK_KEY: unbatch(info[MASK_KEY], 0)} if MASK_KEY in info else {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self._single(*checked_reset(self._name, self._vector, seed))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = _stacked(self.action_space, [action])
        observations, reward, terminated, truncated, info = checked_step(self._name, self._vector, actions)
        observation, info = self._single(observations, info)
        return observation, reward[0], terminated[0], truncated[0], info

    def close(self) -> None:
        self._vector.close()
