"""Finds out in a trial whether an environment changes a global or a class attribute.

Its copies may then depend on each other, as when a counter gives each a port, or all draw from one seeded generator.
In processes of their own they would all get the same port, or the same numbers.
"""

import gc
import itertools
import pickle
import random
import sys
import sysconfig
import zlib
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from queue import Queue
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from actors.environments.ids import GIVEN, Kind, kind_of
from actors.environments.registry import creator_of, find_source, find_wrapper
from protocol.settings import EnvSettings

MAX_DEPTH = 4
MAX_ITEMS = 100  # of each container, beyond which only its length counts
MAX_ARRAY_BYTES = 2**20
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *(path for path in sys.path if Path(path).name.endswith("-packages")))
# Their globals are not the environment's own.
_FRAMEWORKS = {"actors", "deploy", "learner", "protocol", "replay_server", "repertory", "gymnasium", "pettingzoo"}


class SharedState:
    """Watches the modules that the user wrote, and the installed packages that the settings name."""

    def __init__(self, settings: EnvSettings) -> None:
        self.changed = ""  # the name of a variable that has changed, if any has
        self._given = {settings.name: GIVEN[settings.name]} if settings.name in GIVEN else {}
        self._packages: set[str] = set()
        if kind_of(settings.name) is not Kind.OPENSPIEL:
            named = [creator_of(find_source(settings.name)), *(find_wrapper(one)[0] for one in settings.wrappers)]
            self._packages = {_package(getattr(one, "__module__", "")) for one in named} - sys.stdlib_module_names
        self._before = self._snapshot()

    def look(self) -> None:
        """Compare the variables with what they were at the previous look."""
        now = self._snapshot()
        for module in self._before.keys() & now.keys():
            differing = now[module].items() ^ self._before[module].items()
            if differing and not self.changed:
                self.changed = min(name for name, _ in differing)
        self._before = now

    def _snapshot(self) -> dict[str, dict[str, object]]:
        """By module: a fingerprint of each of its variables."""
        self._modules = {name: module for name, module in sys.modules.copy().items() if self._is_own(name, module)}
        self._seen: set[int] = set()
        snapshot = {name: dict(self._variables(name, module)) for name, module in self._modules.items()}
        return snapshot | {name: {name: self._fingerprint(given, MAX_DEPTH)} for name, given in self._given.items()}

    def _is_own(self, name: str, module: object) -> bool:
        if type(module) is not ModuleType or _package(name) in _FRAMEWORKS:
            return False
        file = vars(module).get("__file__")
        is_users = isinstance(file, str) and not file.startswith(_LIBRARY_FOLDERS)
        return is_users or name == "__main__" or _package(name) in self._packages

    def _variables(self, prefix: str, owner: object) -> Iterator[tuple[str, object]]:
        for name, value in _attributes(owner).items():
            if self._is_own_class(value) and type(owner) is ModuleType:
                yield from self._variables(f"{prefix}.{name}", value)
            else:
                yield f"{prefix}.{name}", self._fingerprint(value, MAX_DEPTH)

    def _is_own_class(self, value: Any) -> bool:
        return issubclass(type(value), type) and value.__module__ in self._modules

    def _fingerprint(self, value: Any, depth: int) -> object:
        """Something hashable that changes when `value` does. Other libraries' objects count only by their identity."""
        kind = type(value)
        if kind in (int, float, bool, str, bytes, itertools.count) or issubclass(kind, np.generic):
            return value if kind in (str, bytes) else repr(value)
        if kind is np.ndarray and value.nbytes <= MAX_ARRAY_BYTES:
            return zlib.crc32(value.tobytes())
        if kind in (random.Random, np.random.RandomState, np.random.Generator):
            return zlib.crc32(pickle.dumps(value))
        if not depth or id(value) in self._seen:
            return id(value)
        self._seen.add(id(value))
        parts = self._parts(value)
        return id(value), len(parts), *(self._fingerprint(part, depth - 1) for part in parts[:MAX_ITEMS])

    def _parts(self, value: Any) -> list[Any]:
        kind = type(value)
        if issubclass(kind, dict):
            return list(dict.values(value))
        if kind in (list, tuple, set, deque):
            return list(value)
        if kind is partial:
            return [value.func, *value.args, *value.keywords.values()]
        if kind is FunctionType and value.__module__ in self._modules:
            return [*(value.__defaults__ or ()), *gc.get_referents(*(value.__closure__ or ()))]
        if kind in (SimpleNamespace, Queue) or self._is_own_class(kind) or self._is_own_class(value):
            return list(_attributes(value).values())
        return []


def _package(module: str) -> str:
    return module.partition(".")[0]


def _attributes(owner: object) -> dict[str, Any]:
    """Without Python's own, and without modules, which appear as they are imported."""
    own = dict(getattr(owner, "__dict__", {}))
    return {name: value for name, value in own.items() if not (name.startswith("__") or type(value) is ModuleType)}
