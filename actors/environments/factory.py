"""Builds what `env.id` names, a Gymnasium environment or a board game, as `BatchedEnvironments`."""

from collections.abc import Sequence

from actors.environments import gymnasium_task
from actors.environments.batched import BatchedEnvironments
from actors.environments.boards import Boards
from actors.environments.ids import GIVEN, Kind, kind_of, without_prefix
from actors.environments.registry import UNTRIED
from actors.environments.vector import Environments
from protocol.errors import InputError
from protocol.formats.spaces import Reading
from protocol.game import Game
from protocol.game_state import GameState
from protocol.settings import EnvSettings, Settings
from protocol.task import Task
from protocol.transport.packing import stored_bytes
from protocol.users_modules import import_users_module
from protocol.variables import with_variables


def make_environments(
    run: Settings, task: Task, count: int, opening_moves: int = 0, info_keys: Sequence[str] = ()
) -> BatchedEnvironments:
    """Make `count` environments of the task.

    `opening_moves` applies only to a board game, and `info_keys` only to a Gymnasium environment.
    """
    if task.game:
        return Boards(task.game, count, run.env.max_moves, opening_moves)
    return gymnasium_environments(run.env, task, count, run.actors.threads, info_keys)


def gymnasium_environments(
    settings: EnvSettings, task: Task, count: int, threads: int = 1, info_keys: Sequence[str] = ()
) -> Environments:
    """Make `count` environments, and refuse them if their spaces are not the task's."""
    assert task.spaces
    return Environments(settings, count, threads, info_keys, task.spaces.reading, task.spaces)


def describe(settings: EnvSettings, reading: Reading = UNTRIED) -> Task:
    """Try out the environment, and return its observation and action spaces as a `Task`."""
    game = find_game(settings)
    if game is None:
        return gymnasium_task.describe(settings, reading)
    if settings.history != 1:
        raise InputError("env.history must be 1 for a board game, whose observation is the whole position")
    stored = stored_bytes(game.inspect(game.initial(1)).observation)
    return Task(
        settings.name,
        game.frame,
        1,
        1.0,
        game.actions,
        masked=True,
        stored_frame_bytes=stored,
        game=game,
        has_states=True,
    )


def find_game(settings: EnvSettings) -> Game | None:
    """The board game that `env.id` names, or None. OpenSpiel is imported only for a run that needs it."""
    kind, name = kind_of(settings.name), without_prefix(settings.name)
    if kind is Kind.OPENSPIEL:
        from actors.games import compiled

        kwargs = {"openspiel_planes": not settings.compiled_rules} | with_variables(settings.kwargs)
        return compiled.board_game(name, kwargs)
    module = settings.name.partition(":")[0]
    if not (kind is Kind.OWN and module and name):
        return None
    state_class = GIVEN.get(settings.name)
    if state_class is None:
        state_class = getattr(import_users_module(module, settings.name, "environment"), name, None)
    if isinstance(state_class, type) and issubclass(state_class, GameState):
        from actors.games.own import OwnGame

        return OwnGame(state_class, with_variables(settings.kwargs))
    return None
