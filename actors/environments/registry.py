"""Finds the environment, the board game and the wrappers that settings name."""

import importlib
import importlib.util
import inspect
import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from actors.environments import feedback
from actors.environments.atari import is_atari_spec
from actors.environments.builtin import outside
from actors.environments.envpool import EnvPool
from actors.environments.ids import GIVEN, Kind, kind_of, without_prefix
from protocol.errors import InputError, unknown
from protocol.interfaces.choices import FEEDBACK
from protocol.interfaces.game import Game
from protocol.interfaces.game_state import GameState
from protocol.process.users_modules import file_in_place_of_module, import_users_module
from protocol.process.variables import with_variables
from protocol.settings import EnvSettings, Wrapper

Creator = Callable[..., Any]
# A wrapper's class or function, and its keyword arguments.
WrapperCall = tuple[Creator, dict[str, Any]]

_EXTRAS = {"MinAtar": ("minatar.gym", "minatar"), "ALE": ("ale_py", "atari")}
# Packages that register their ids when they are imported. Those that are installed are tried for an unknown id.
_REGISTERING_PACKAGES = ("minigrid", "highway_env", "ale_py")
# The packages whose environments are only simulations. Any other could be a real rig, or cost money.
_SIMULATORS = ("gymnasium.envs.", "ale_py.", "minatar.", "minigrid.")

gymnasium.register("Repertory/Recall-v0", "actors.environments.builtin.recall:Recall")
gymnasium.register("Repertory/LightDark-v0", "actors.environments.builtin.light_dark.task:LightDark")
gymnasium.register(outside.ID, outside.Outside)


def find_source(env_id: str) -> EnvSpec | Creator:
    """The registered spec, or else the class or function, that `env_id` names."""
    if env_id in GIVEN:
        return GIVEN[env_id]
    if kind_of(env_id) is Kind.PETTINGZOO:
        return _find_pettingzoo(env_id)
    if kind_of(env_id) is Kind.ENVPOOL:
        return partial(EnvPool, without_prefix(env_id))
    module_name, _, name = env_id.rpartition(":")
    module = import_users_module(module_name, env_id, "environment") if module_name else None
    namespace = name.partition("/")[0]
    if namespace in _EXTRAS:
        _register(namespace)
    if module is None:
        _import_packages_until_registered(name)
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    if module is None and name.endswith(".py"):
        raise file_in_place_of_module(name, "environment")
    if module is None:
        error = unknown("environment", name, gymnasium.registry)
        raise InputError(f"{error} (if a package or a file of yours registers it, write MODULE:{name})")
    if creator := _callable_in(module, name):
        return creator
    raise unknown("environment", name, [*gymnasium.registry, *_callable_names(module)])


def _import_packages_until_registered(name: str) -> None:
    for package in _REGISTERING_PACKAGES:
        if name not in gymnasium.registry and importlib.util.find_spec(package):
            importlib.import_module(package)


def _callable_in(module: ModuleType, qualified_name: str) -> Creator | None:
    found: Any = module
    for part in qualified_name.split("."):
        found = getattr(found, part, None)
    return found if callable(found) else None


def _callable_names(module: ModuleType) -> list[str]:
    return [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]


@cache
def _register(namespace: str) -> None:
    name, extra = _EXTRAS[namespace]
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError:
        raise InputError(f"{namespace} environments need the {extra!r} extra: pip install '.[{extra}]'") from None
    if namespace == "ALE":
        module.ALEInterface.setLoggerMode(module.LoggerMode.Error)
    elif "MinAtar/Breakout-v1" not in gymnasium.registry:
        module.register_envs()


def _find_pettingzoo(env_id: str) -> Creator:
    """What builds `pettingzoo:NAME`, in its parallel form if it has one.

    NAME is a module with `parallel_env` or `env`, or else an id of PettingZoo's registry, whose namespace is optional.
    """
    name = re.sub(r"-(?=v\d+$)", "_", without_prefix(env_id).strip().replace("/", "."))
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"environment {env_id!r}: write pettingzoo:MODULE, such as pettingzoo:connect_four_v3")
    # PettingZoo deprecates its own environments' modules, and NAME-vN is only ever an id.
    is_theirs = name.startswith(("pettingzoo.", "mpe2."))
    creator = None if is_theirs or "-" in env_id else _pettingzoo_module(env_id, name)
    creator = creator or _pettingzoo_id(env_id, name)
    creator = creator or _pettingzoo_module(env_id, name if is_theirs else f"pettingzoo.{name}")
    if creator is None:
        raise InputError(
            f"environment {env_id!r}: there is no module {name!r} in PettingZoo, in mpe2, installed or in the current "
            "folder. Check its version, and that the extra is there: pip install '.[pettingzoo]'"
        )
    return creator


def _pettingzoo_module(env_id: str, name: str) -> Creator | None:
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise _missing(env_id, error) from None
    creator: Creator | None = getattr(module, "parallel_env", None) or getattr(module, "env", None)
    if not callable(creator):
        raise InputError(f"environment {env_id!r}: {module.__name__} has neither `parallel_env` nor `env`")
    return creator


def _pettingzoo_id(env_id: str, name: str) -> Creator | None:
    try:
        from pettingzoo import aec_registry, parallel_registry
    except ImportError:
        return None
    wanted = re.sub(r"_(?=v\d+$)", "-", name.removeprefix("pettingzoo.").replace("mpe2.", "mpe.")).replace(".", "/")

    def matching() -> list[Any]:
        specs = [*parallel_registry.values(), *aec_registry.values()]
        return [spec for spec in specs if wanted in (spec.id, spec.id.rpartition("/")[2])]

    if not matching() and importlib.util.find_spec("mpe2"):
        importlib.import_module("mpe2")  # which registers its environments
    if not (specs := matching()):
        return None

    def create(**kwargs: Any) -> Any:
        try:
            return specs[0].make(**kwargs)
        except ModuleNotFoundError as error:
            raise _missing(env_id, error) from None

    return create


def _missing(env_id: str, error: ModuleNotFoundError) -> InputError:
    return InputError(f"environment {env_id!r} needs the module {error.name!r}. Install it")


def find_game(settings: EnvSettings) -> Game | None:
    """The board game that `env.id` names, or None. OpenSpiel is imported only for a run that needs it."""
    kind, name = kind_of(settings.name), without_prefix(settings.name)
    if kind is Kind.OPENSPIEL:
        from actors.games import compiled

        return compiled.board_game(name, with_variables(settings.kwargs))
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


def find_wrapper(wrapper: str | Wrapper, vector: bool = False) -> WrapperCall:
    """The class or function of an entry of `env.wrappers`, and its arguments, which are checked against it.

    With `vector`, a bare name is one of Gymnasium's wrappers for vector environments.
    """
    if isinstance(wrapper, str):
        wrapper = Wrapper(name=wrapper)
    module_name, _, name = wrapper.name.rpartition(":")
    library = "gymnasium.wrappers.vector" if vector else "gymnasium.wrappers"
    if wrapper.name == FEEDBACK and not vector:
        library = feedback.__name__
    module = import_users_module(module_name or library, wrapper.name, "wrapper")
    creator = _callable_in(module, name)
    if creator is None:
        raise unknown("vector wrapper" if vector else "wrapper", name, _callable_names(module))
    try:
        inspect.signature(creator).bind("the environment", **wrapper.kwargs)
    except TypeError as error:
        raise InputError(f"env.wrappers: the kwargs of {wrapper.name} do not suit it: {error}") from None
    return creator, wrapper.kwargs


def creator_of(source: EnvSpec | Creator) -> Any:
    """The class or function behind a source, in its single form if it has one."""
    if not isinstance(source, EnvSpec):
        return source
    entry_point = source.entry_point or source.vector_entry_point
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def is_atari(settings: EnvSettings) -> bool:
    """Whether the id is one of ale-py's games."""
    source = find_source(settings.name)
    return isinstance(source, EnvSpec) and is_atari_spec(source)


def renders(settings: EnvSettings) -> bool:
    """Whether the environment can render RGB arrays."""
    creator = creator_of(find_source(settings.name))
    metadata = getattr(creator, "metadata", None)
    return (
        isinstance(metadata, Mapping)
        and "rgb_array" in metadata.get("render_modes", ())
        and takes_render_mode(settings)
    )


def takes_render_mode(settings: EnvSettings) -> bool:
    creator = creator_of(find_source(settings.name))
    parameters = inspect.signature(creator).parameters.values() if creator else ()
    return any(parameter.name == "render_mode" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def is_simulator(settings: EnvSettings) -> bool:
    """Whether the environment is a library's simulation that can render, with no code of the user's around it."""
    wrappers = [one if isinstance(one, str) else one.name for one in settings.wrappers]
    if settings.name in GIVEN or any(":" in name for name in wrappers):
        return False
    kind = kind_of(settings.name)
    if kind is Kind.OPENSPIEL:
        return True
    source = find_source(settings.name)
    if isinstance(source, EnvSpec):
        return str(source.entry_point).startswith(_SIMULATORS) and renders(settings)
    return kind is Kind.PETTINGZOO and source.__module__.startswith(("pettingzoo.", "mpe2."))
