"""Finds the environment and the wrappers that settings name, and makes a Gymnasium vector environment of them."""

import importlib
import importlib.util
import inspect
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from actors.environments.atari import FULL_SCREEN, RenderedAtari
from actors.environments.atari_preprocessing import is_atari_spec, without_life_options
from actors.environments.building import Creator, WrapperCall, build_copy
from actors.environments.builtin import outside
from actors.environments.copies import AnyEnv, Copies
from actors.environments.ids import GIVEN, Kind, kind_of
from actors.environments.multi_agent import pettingzoo
from actors.environments.native import AnyVectorEnv, make_native
from protocol.errors import InputError, unknown
from protocol.formats.spaces import Reading
from protocol.lifecycle import close_with_role
from protocol.settings import EnvSettings, Wrapper
from protocol.users_modules import file_in_place_of_module, import_users_module
from protocol.variables import with_variables

UNTRIED = Reading()  # flat observations, one action head, and masks from wherever they turn up

# The runtime stacks frames, so that replay stores each once, and scores are reported unclipped.
_ATARI = {"stack_num": 1, "reward_clipping": False}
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
        return pettingzoo.find_creator(env_id)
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


def find_wrapper(wrapper: str | Wrapper) -> WrapperCall:
    """The class or function of an entry of `env.wrappers`, and its arguments, which are checked against it."""
    if isinstance(wrapper, str):
        wrapper = Wrapper(name=wrapper)
    module_name, _, name = wrapper.name.rpartition(":")
    module = import_users_module(module_name or "gymnasium.wrappers", wrapper.name, "wrapper")
    creator = _callable_in(module, name)
    if creator is None:
        raise unknown("wrapper", name, _callable_names(module))
    try:
        inspect.signature(creator).bind("the environment", **wrapper.kwargs)
    except TypeError as error:
        raise InputError(f"env.wrappers: the kwargs of {wrapper.name} do not suit it: {error}") from None
    return creator, wrapper.kwargs


def is_atari(settings: EnvSettings) -> bool:
    """Whether the id is one of ale-py's games."""
    source = find_source(settings.name)
    return isinstance(source, EnvSpec) and is_atari_spec(source)


def renders(settings: EnvSettings) -> bool:
    """Whether the environment can render RGB arrays."""
    source = find_source(settings.name)
    creator: Any = source
    if isinstance(source, EnvSpec):
        entry_point = source.entry_point or source.vector_entry_point
        creator = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    metadata = getattr(creator, "metadata", None)
    if not isinstance(metadata, Mapping) or "rgb_array" not in metadata.get("render_modes", ()):
        return False
    parameters = inspect.signature(creator).parameters.values()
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


def make_vector(settings: EnvSettings, count: int, threads: int, reading: Reading = UNTRIED) -> AnyVectorEnv:
    """Make `count` environments with next-step autoreset: natively vectorised if possible, and otherwise `Copies`."""
    vector = native_vector(settings, count, threads, reading)
    if vector is None:
        vector = Copies(settings.name, copy_builder(settings, reading), count)
    close_with_role(vector)
    return vector


def native_vector(settings: EnvSettings, count: int, threads: int, reading: Reading) -> AnyVectorEnv | None:
    """The id's own vector form, or None if it has none that suits the settings."""
    source = find_source(settings.name)
    if not isinstance(source, EnvSpec):
        return None
    atari = is_atari_spec(source)
    if atari and settings.kwargs.get("stack_num", 1) != 1:
        raise InputError("env.kwargs.stack_num: stack frames with env.history instead")
    wrapped = source.additional_wrappers or settings.wrappers
    if wrapped and not source.entry_point:
        raise InputError(f"environment {settings.name!r} has only a vector form, which takes no wrappers")
    if wrapped or not source.vector_entry_point or (reading.form == "copies" and source.entry_point):
        return None
    if not atari:
        return make_native(settings.name, source, with_variables(settings.kwargs), count, reading)
    kwargs = {**_ATARI, "num_threads": threads, **without_life_options(with_variables(settings.kwargs))}
    render_mode = kwargs.pop("render_mode", None)
    native = make_native(settings.name, source, kwargs, count, reading)
    twin = make_native(settings.name, source, kwargs | FULL_SCREEN, count, reading) if native and render_mode else None
    return RenderedAtari(native, twin) if native and twin else native


def copy_builder(settings: EnvSettings, reading: Reading) -> Callable[[], AnyEnv]:
    """A function that builds one copy, with its wrappers."""
    wrappers = [find_wrapper(wrapper) for wrapper in settings.wrappers]
    return partial(build_copy, settings.name, find_source(settings.name), settings.kwargs, wrappers, reading)
