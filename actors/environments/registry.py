"""Finds an environment by its id, and makes a Gymnasium vector environment of it."""

import importlib
from functools import cache
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AutoresetMode, VectorEnv

from actors.environments.builtin import outside
from protocol.errors import InputError, unknown
from protocol.settings import EnvSettings

AnyVectorEnv = VectorEnv[Any, Any, Any]

# The runtime stacks frames, so that replay stores each once, and scores are reported unclipped.
_ATARI = {"stack_num": 1, "reward_clipping": False}
_EXTRAS = {"MinAtar": ("minatar.gym", "minatar"), "ALE": ("ale_py", "atari")}

gymnasium.register("Repertory/Recall-v0", "actors.environments.builtin.recall:Recall")
gymnasium.register("Repertory/LightDark-v0", "actors.environments.builtin.light_dark.task:LightDark")
gymnasium.register(outside.ID, outside.Outside)


def import_users_module(module: str, env_id: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the user's module is there, and its own import failed
        raise InputError(
            f"environment {env_id!r}: there is no module {module!r}, installed or in the current folder"
        ) from None


def find_spec(env_id: str) -> EnvSpec:
    module, _, name = env_id.rpartition(":")
    if module:
        import_users_module(module, env_id)
    namespace = name.partition("/")[0]
    if namespace in _EXTRAS:
        _register(namespace)
    if name not in gymnasium.registry:
        raise unknown("environment", name, gymnasium.registry)
    return gymnasium.registry[name]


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


def is_atari(settings: EnvSettings) -> bool:
    return find_spec(settings.name).namespace == "ALE"


def renders(settings: EnvSettings) -> bool:
    """Whether the environment can render RGB arrays. ale-py's vector environment cannot, but its frames are images."""
    spec = find_spec(settings.name)
    source = spec.entry_point or spec.vector_entry_point
    kind = load_env_creator(source) if isinstance(source, str) else source
    return not is_atari(settings) and "rgb_array" in getattr(kind, "metadata", {}).get("render_modes", ())


def make_vector(settings: EnvSettings, count: int, threads: int) -> AnyVectorEnv:
    """Make `count` environments with next-step autoreset, natively vectorised if the environment offers that."""
    spec, kwargs = find_spec(settings.name), settings.kwargs
    if is_atari(settings):
        if kwargs.get("stack_num", 1) != 1:
            raise InputError("env.kwargs.stack_num: stack frames with env.history instead")
        kwargs = {**_ATARI, "num_threads": threads, **kwargs}
    if spec.vector_entry_point and not spec.additional_wrappers:
        native = gymnasium.make_vec(spec, count, "vector_entry_point", **kwargs)
        if native.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP) == AutoresetMode.NEXT_STEP:
            return native
        native.close()
        if not spec.entry_point:
            raise InputError(f"environment {settings.name!r}: its autoreset mode must be NEXT_STEP")
    return gymnasium.vector.SyncVectorEnv(
        [lambda: gymnasium.make(spec, disable_env_checker=True, **kwargs)] * count,
        copy=False,
        autoreset_mode=AutoresetMode.NEXT_STEP,
    )
