"""Names the classes and functions that are passed as `env`, and finds them again when their run is resumed or scored.

A run folder holds only the name, as `env.id`. The callable itself is in `GIVEN` for the length of one API call.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from actors.environments.ids import GIVEN, kind_of
from actors.environments.registry import Creator, find_source
from protocol.errors import InputError
from protocol.formats.run_folder import RunFolder
from protocol.process.global_random import keeping_global_generators
from repertory._launch.build import stored_experiment
from repertory._launch.plugins import allow_users_modules
from repertory._launch.stored_run import open_run
from repertory._launch.trust import check_trusted

Creators = dict[str, Creator]  # by the name in `env.id`
EnvArgument = str | Creator | Sequence[str | Creator] | None

# What this process has given to each run. Names alone would not do, as all of a script's lambdas share one.
_BY_RUN: dict[Path, Creators] = {}


@contextmanager
def giving(creators: Creators) -> Iterator[None]:
    """Make these names stand for their classes or functions, inside the block."""
    before = dict(GIVEN)
    GIVEN.update(creators)
    try:
        yield
    finally:
        GIVEN.clear()
        GIVEN.update(before)


def remember(run: Path, creators: Creators) -> None:
    _BY_RUN[run.resolve()] = creators


def remembered(run: Path) -> Creators:
    return dict(_BY_RUN.get(run.expanduser().resolve(), {}))


def name_environments(env: EnvArgument) -> tuple[str | list[str] | None, Creators]:
    """Turn the `env` of a new run into the value of `env.id`, and the callables for which its names stand."""
    if env is None:
        return None, {}
    names: list[str] = []
    creators = {}
    for one in listed(env):
        if isinstance(one, str):
            names.append(one)
            continue
        name = _name_of(one)
        if name in names:
            name = f"{name}.<{len(names) + 1}>"
        names.append(name)
        creators[name] = one
    return (names if isinstance(env, list | tuple) else names[0]), creators


def listed(env: EnvArgument) -> list[str | Creator]:
    """`env` as a list, with one entry for each task."""
    entries: list[Any] = list(env) if isinstance(env, list | tuple) else [env]
    for one in entries:
        if not (isinstance(one, str) or callable(one)):
            raise InputError(
                f"env is an instance of {type(one).__name__}. Each actor builds copies of its own, so pass an id, "
                "a class, or a function that returns a new environment, such as `lambda: MyEnv(size=5)`"
            )
    return entries


def listed_for(run: Path, names: list[str], env: EnvArgument) -> list[str | Creator]:
    """`env` as a list, which must have an entry for each of the run's tasks."""
    given = listed(env)
    if len(given) != len(names):
        raise InputError(f"{run} learned {', '.join(names)}. Give one environment for each, not {len(given)} in all")
    return given


def _name_of(creator: Creator) -> str:
    """`module:QualName`. Unless importing that gives `creator` itself, a part in <brackets> keeps it from importing.

    Otherwise a resume of `partial(Maze, size=9)` would import `Maze`, and go on with its default size.
    """
    named: Any = creator
    while isinstance(named, partial):
        named = named.func
    if not hasattr(named, "__qualname__"):
        named = type(named)
    name = f"{named.__module__}:{named.__qualname__}"
    with suppress(AttributeError):
        if attrgetter(named.__qualname__)(sys.modules.get(named.__module__)) is creator:
            return name
    return name if "<" in name else f"{name}.<{type(creator).__name__}>"


def environments_of(run: Path, env: EnvArgument = None) -> Creators:
    """The callables that an existing run needs in order to play: those in `env`, or else those that it was given here.

    Refuses a run whose environment cannot be found, and says how to give it.
    """
    folder = RunFolder.open(run)
    settings = open_run(folder.path).settings()
    names = [task.name for task in settings.env.each()]
    allow_users_modules(names)
    creators = remembered(folder.path) if env is None else _replacements(run, names, listed_for(run, names, env))
    with giving(creators):
        check_trusted(run, [settings], ["algorithm", "env"])
    for name in names:
        if name in creators or not kind_of(name).names_module:
            continue
        try:
            source = find_source(name)
        except InputError as error:
            cause = "was given in Python" if name.startswith("__main__:") or "<" in name else f"is missing ({error})"
            raise InputError(
                f"the environment of {run}, {name}, {cause}, and a run stores no code. Give it again: in Python as "
                "env=MyEnv, or to the command as --env my_module:MyEnv"
            ) from None
        if name.startswith("__main__:"):  # no other process could import it
            creators[name] = _as_creator(source)
    if env is not None:
        with giving(creators), keeping_global_generators():
            stored_experiment(folder, settings, try_environments=True)  # refuses one with other spaces
    return creators


def _replacements(run: Path, names: list[str], given: list[str | Creator]) -> Creators:
    """Pair the environments that are given again with the run's own names for them, in order."""
    creators = {}
    for name, one in zip(names, given, strict=True):
        if one == name:
            continue
        if not kind_of(name).names_module:
            raise InputError(
                f"{run} learned {name}, and --env can only stand in for a run's own class or function. "
                f"For another environment, start a new run with --init-from {run}"
            )
        creators[name] = _as_creator(find_source(one)) if isinstance(one, str) else one
    return creators


def _as_creator(source: EnvSpec | Creator) -> Creator:
    return partial(gymnasium.make, source, disable_env_checker=True) if isinstance(source, EnvSpec) else source
