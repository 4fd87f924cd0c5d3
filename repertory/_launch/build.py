"""Builds the experiment, one algorithm for each task, that every role is given."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from actors.environments.builtin import outside
from actors.environments.multi_agent.policies import describe_policies, policy_tasks
from actors.environments.registry import find_game
from actors.environments.spaces.resizing import resizable
from actors.environments.trial import describe, describe_again, describe_resized, recorded_task
from actors.environments.vector import Environments
from learner.members.datasets import DatasetExperiment
from learner.members.tasks import MultitaskExperiment
from learner.members.team import Team
from protocol.errors import InputError
from protocol.formats.migration import first_reading
from protocol.formats.run_folder import RunFolder
from protocol.formats.spaces import Normalized, Reading, Spaces, read_spaces, write_spaces
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.experiment import Experiment
from protocol.interfaces.members import member_tasks
from protocol.interfaces.task import Task
from protocol.process.variables import with_variables, without_values
from protocol.settings import EnvSettings, Section, Settings
from repertory._launch.config import convert
from repertory._launch.plugins import allow_users_modules, check_own_settings, find_algorithm
from repertory._launch.trust import check_trusted
from repertory.networks.bodies import is_user_body


def build_experiment(settings: Settings, like: Experiment | None = None) -> Experiment:
    """Build the algorithm for each environment. The result's `run` has all defaults filled in, the algorithm's too.

    Learning an environment's spaces means starting it, so those that the experiment `like` already knows are reused,
    and any others are read as `like` reads its own.
    """
    known_algorithms = like.algorithms if like else {}

    def task_for(env: EnvSettings, reading: Reading) -> Task:
        for algorithm in known_algorithms.values():
            if algorithm.run.env == env:
                return algorithm.task
            if algorithm.task.spaces:
                reading = replace(algorithm.task.spaces.reading, masks="unknown")
                if algorithm.task.name == env.name:
                    return describe_again(env, algorithm.task.spaces, reading)
        return describe(env, _as_its_source(reading, settings.learner.init_from))

    def policies_for(env: EnvSettings, reading: Reading) -> dict[str, Task]:
        known = like.algorithm() if like else None
        if not (known and known.task.agents):
            return describe_policies(env, _as_its_source(reading, settings.learner.init_from))
        tasks = member_tasks(known)
        if known.run.env == env:
            return tasks
        return policy_tasks(env, {name: task.spaces for name, task in tasks.items() if task.spaces}, check=True)

    return _build(settings, task_for, policies_for)


def _as_its_source(reading: Reading, init_from: str) -> Reading:
    """A warm start looks for tables only if the run that it starts from did, or that run's layers would not fit."""
    source = RunFolder.around(Path(init_from).expanduser())
    if not (init_from and source) or any(one.reading.finds_tables for one in (read_spaces(source) or {}).values()):
        return reading
    return replace(reading, finds_tables=False)


def stored_experiment(
    folder: RunFolder, settings: Settings, try_environments: bool = False, resizes: bool = False
) -> Experiment:
    """Build the experiment of an existing run, which reads its environments as it did at its first launch.

    An environment whose spaces the folder records is started only with `try_environments`, to check that it has them.
    If it `resizes`, one with sets is started too, and may have sets of other sizes.
    Settings that name untrusted code are refused before it would be imported.
    """
    recorded = read_spaces(folder.path)
    check_trusted(folder.path, [settings], ["algorithm"])

    def check_environments() -> None:
        check_trusted(folder.path, [settings], ["env"])

    if try_environments or not recorded:
        check_environments()

    def task_for(env: EnvSettings, reading: Reading) -> Task:
        if recorded is None:
            return describe(env, Reading(**first_reading(_masks_at_reset(env))))
        nearest = recorded.get(env.name) or next(iter(recorded.values()), None)
        if resizes and nearest and resizable(nearest):
            check_environments()
            if find_algorithm(str(settings.algorithm["name"])).fits_any_rows:
                return describe_resized(env, nearest)
            return describe_again(env, nearest, nearest.reading)
        if env.name not in recorded:  # a board game, or another environment to evaluate in
            check_environments()
            readings = [replace(spaces.reading, masks="unknown") for spaces in recorded.values()]
            return describe(env, readings[0] if readings else reading)
        spaces = recorded[env.name]
        return describe_again(env, spaces, spaces.reading) if try_environments else recorded_task(env, spaces)

    def policies_for(env: EnvSettings, reading: Reading) -> dict[str, Task]:
        return policy_tasks(env, recorded, try_environments) if recorded else describe_policies(env, reading)

    return _build(settings, task_for, policies_for)


def _masks_at_reset(env: EnvSettings) -> bool:
    if find_game(env):
        return False
    with closing(Environments(env, 1, reading=Reading(literal_bounds=True))) as environments:
        environments.reset(np.random.SeedSequence(0))
        return environments.masks.source == "info"


def record_spaces(folder: RunFolder, experiment: Experiment) -> None:
    """Write what `stored_experiment` reads. Call it before the config is written, which makes the folder a run."""
    spaces: dict[str, Spaces] = {}
    for algorithm in experiment.algorithms.values():
        spaces |= {name: own.task.spaces for name, own in algorithm.members.items() if own.task.spaces}
    write_spaces(folder.path, spaces)


def _new_reading(algorithm_class: type[Algorithm[Any]], algorithm_settings: Section, run: Settings) -> Reading:
    """How a new run reads its environments."""
    serves_outside = run.actors.serve_act or not (run.actors.count or run.offline) or run.env.id == outside.ID
    normalizes = getattr(algorithm_settings, "normalize_observations", False)
    replaces: list[Normalized] = ["observations"] if normalizes else []
    any_scale = algorithm_class.standardizes_returns or algorithm_class.imitates
    if any_scale or getattr(algorithm_settings, "normalize_rewards", False):
        replaces.append("rewards")
    indexed = algorithm_class.takes_indices and not serves_outside  # a user's own actors write one-hots
    return Reading(
        sets=None,
        # A user's own network, actors or algorithm may expect a Box as it is.
        finds_tables=indexed and not is_user_body(str(getattr(algorithm_settings, "body", ""))),
        privileged=algorithm_class.takes_privileged,
        sees_state=algorithm_class.cooperates and algorithm_class.takes_privileged,
        heads=algorithm_class.takes_heads,
        indexed=indexed,
        agent_ids=algorithm_class.takes_agents,
        needs_bounds=algorithm_class.squashes_actions,
        refuses_varying=True,
        preprocesses_atari=True,
        form="unknown",
        float64_parts=None if normalizes else (),
        replaces=tuple(replaces),
    )


def _build(
    settings: Settings,
    task_for: Callable[[EnvSettings, Reading], Task],
    policies_for: Callable[[EnvSettings, Reading], dict[str, Task]],
) -> Experiment:
    """`task_for` gives an environment's task, and `policies_for` each policy's if the algorithm takes several agents.

    Both are also told how a new run would read that environment.
    """
    given = dict(settings.algorithm)
    name = str(given.pop("name"))
    allow_users_modules(*settings.algorithm.values(), settings.env.id, settings.env.wrappers)
    algorithm_class = find_algorithm(name)
    check_own_settings(name, given)
    algorithm_settings = convert(with_variables(given), algorithm_class.settings_type, "algorithm")
    resolved = replace(
        settings, algorithm={"name": name, **without_values(msgspec.to_builtins(algorithm_settings), given)}
    )
    reading = _new_reading(algorithm_class, algorithm_settings, settings)
    if algorithm_class.takes_agents:
        env, *others = settings.env.each()
        if others:
            raise InputError(f"{name} plays one environment, and env.id lists several")
        run = replace(resolved, env=env)
        policies = {
            key: algorithm_class(algorithm_settings, run, task) for key, task in policies_for(env, reading).items()
        }
        return Experiment(resolved, {env.name: Team(policies)})
    if settings.env.policies:
        raise InputError(f"env.policies is for several agents, and {name} takes one. Use the preset `ppo-self-play`")
    algorithms = {}
    for env in settings.env.each():
        task = task_for(env, reading)
        algorithms[env.name] = algorithm_class(algorithm_settings, replace(resolved, env=env), task)
    if len(algorithms) > 1:
        return MultitaskExperiment(resolved, algorithms)
    return (DatasetExperiment if settings.replay.dataset else Experiment)(resolved, algorithms)
