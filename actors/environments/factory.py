"""Whatever `env.id` names, a Gymnasium environment or a board game, behind one interface."""

from collections.abc import Sequence

from actors.environments import vector
from actors.environments.boards import Boards
from actors.environments.registry import import_users_module
from actors.environments.vector import Environments
from protocol.errors import InputError
from protocol.game import Game
from protocol.game_state import GameState
from protocol.settings import EnvSettings, Settings
from protocol.task import Task
from protocol.transport.packing import stored_bytes

AnyEnvironments = Environments | Boards


def make_environments(
    run: Settings, task: Task, count: int, opening_moves: int = 0, info_keys: Sequence[str] = ()
) -> AnyEnvironments:
    if task.game:
        return Boards(task.game, count, run.env.max_moves, opening_moves)
    return Environments(run.env, count, run.actors.threads, info_keys)


def describe(settings: EnvSettings) -> Task:
    game = find_game(settings)
    if game is None:
        return vector.describe(settings)
    if settings.history != 1:
        raise InputError("env.history must be 1 for a board game, whose observation is the whole position")
    stored = stored_bytes(game.inspect(game.initial(1)).observation)
    return Task(settings.name, game.frame, 1, 1.0, game.actions, masked=True, stored_frame_bytes=stored, game=game)


def find_game(settings: EnvSettings) -> Game | None:
    """OpenSpiel is imported only for a run that needs it."""
    source, _, name = settings.name.partition(":")
    if source == "openspiel":
        from actors.games import in_a_row, openspiel

        game = openspiel.load(name, settings.kwargs)
        return (in_a_row.InARow if game.get_type().short_name in in_a_row.NAMES else openspiel.OpenSpielGame)(game)
    kind = getattr(import_users_module(source, settings.name), name, None) if source and name else None
    if isinstance(kind, type) and issubclass(kind, GameState):
        from actors.games.own import OwnGame

        return OwnGame(kind, settings.kwargs)
    return None
