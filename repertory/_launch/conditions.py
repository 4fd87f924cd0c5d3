"""The conditions of `repertory eval`: another environment, or changed settings, for the same checkpoint."""

from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec
from msgspec.structs import replace

from actors.environments.ids import Kind, kind_of
from actors.environments.registry import find_game, find_source
from actors.environments.simulators import WIDTH, is_batched
from actors.environments.spaces.resizing import resizable
from actors.environments.trial import change_of_task, describe
from protocol.errors import InputError
from protocol.formats.run_folder import RunFolder
from protocol.formats.spaces import Reading
from protocol.interfaces.task import Task
from protocol.settings import EnvSettings, Settings
from repertory._launch.build import stored_experiment
from repertory._launch.changes import FIXED_BY_REPLAY, SCORED_BY, changed_settings
from repertory._launch.own_environments import EnvArgument, environments_of, giving, listed_for
from repertory._launch.plugins import allow_users_modules
from repertory._launch.stored_run import open_run
from repertory._launch.trust import check_trusted

# What an evaluation reads, by the start of the key.
EFFECTIVE = ("env.", "algorithm.", "actors.environments", "actors.threads", *SCORED_BY)


@contextmanager
def conditions(run: Path, env: EnvArgument, changes: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Inside the block, the run's tasks are played in `env`. Yields the changes with which to open its checkpoint.

    Refuses a setting that would have no effect, and an environment whose spaces are not the run's.
    """
    folder = RunFolder.open(run)
    before = open_run(folder.path).settings()
    after = open_run(folder.path).settings(changes)
    if after.env.id != before.env.id:
        if env is not None:
            raise InputError("name the environment once: with --env, or with --set env.id")
        env = after.env.id
    _check_effective(before, after)
    changes = {**changes, "env.id": before.env.id} if changes else {}
    if env is None and after.env == before.env:
        with giving(environments_of(run)):
            yield changes
        return

    names = [task.name for task in before.env.each()]
    given = listed_for(run, names, names if env is None else env)
    allow_users_modules(names, given, after.env.wrappers)
    creators: dict[str, Any] = {}
    if given == names:
        creators = environments_of(run)
    elif isinstance(given[0], str) and kind_of(given[0]) is Kind.OPENSPIEL and len(names) == 1:
        changes["env.id"] = given[0]
    else:  # a task keeps its name, under which the checkpoint may hold its layers
        pairs = zip(names, given, strict=True)
        creators = {name: find_source(one) if isinstance(one, str) else one for name, one in pairs}
        if kind_of(names[0]) is Kind.OPENSPIEL:
            raise InputError(f"{run} learned {names[0]}, so its --env must be an OpenSpiel game too")
    with giving({name: creator for name, creator in creators.items() if kind_of(name).names_module}):
        check_trusted(run, [after], ["algorithm", "env"])
        trained = stored_experiment(folder, before).tasks
    if given != names:
        with giving(creators):
            for task, settings in zip(trained, before.env.each(), strict=True):
                if task.outside:
                    creators[task.name] = partial(_build_without, set(settings.kwargs), creators[task.name])
                elif task.spaces and task.spaces.width and not is_batched(settings):
                    creators[task.name] = partial(_build_without, {WIDTH}, creators[task.name])
    with giving(creators):
        if trained[0].agents:
            stored_experiment(folder, open_run(folder.path).settings(changes), try_environments=True)
            yield changes
            return
        for task, settings, one in zip(trained, open_run(folder.path).settings(changes).env.each(), given, strict=True):
            label = one if isinstance(one, str) else getattr(one, "__qualname__", "the given environment")
            reading = replace(task.spaces.reading, masks="unknown") if task.spaces else Reading()
            if bool(find_game(settings)) != bool(task.game):
                problem = "only one of the two is a board game"
            elif task.spaces and resizable(task.spaces):
                changes.setdefault("env.id", before.env.id)  # with which the checkpoint is opened for the new sizes
                continue
            else:
                problem = _difference(settings, task, describe(settings, reading))
            if problem:
                raise InputError(f"{label} has other spaces than {run} learned in: {problem}")
        yield changes


def _build_without(names: Container[str], source: Any, /, **kwargs: Any) -> Any:
    """Build an environment without the arguments that only declared the run's own spaces or its width."""
    build = source.make if isinstance(source, EnvSpec) else source
    return build(**{name: value for name, value in kwargs.items() if name not in names})


def _check_effective(before: Settings, after: Settings) -> None:
    for key in changed_settings(before, after):
        if key in FIXED_BY_REPLAY and key != "env.id":
            raise InputError(f"{key} cannot change on eval, as the checkpoint was trained for its present value")
        if not key.startswith(EFFECTIVE):
            advice = {"evaluation.episodes": ". Use --episodes", "seed": ". Use --seed"}.get(key, "")
            raise InputError(f"{key} has no effect on eval{advice}")


def _difference(settings: EnvSettings, trained: Task, tried: Task) -> str:
    """How `tried` differs from what the run's networks take, or "" if it does not."""
    if not (trained.spaces and tried.spaces):
        if (tried.frame.shape, tried.actions) == (trained.frame.shape, trained.actions):
            return ""
        return (
            f"it has positions of {list(tried.frame.shape)} and {tried.actions} moves, "
            f"not {list(trained.frame.shape)} and {trained.actions}"
        )
    return change_of_task(settings, tried.spaces, trained.spaces)
