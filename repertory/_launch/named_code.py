"""Lists what a config names beyond Repertory and its libraries: code to import, variables to read, places to reach."""

import importlib.util
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, Literal

import gymnasium
import msgspec

from actors.environments.ids import Kind, kind_of, without_prefix
from protocol.formats.run_folder import TOML_TIMES
from protocol.interfaces.choices import FEEDBACK
from protocol.secrets import VARIABLE, is_variable, leaves, redacted
from protocol.settings import Settings
from repertory._launch.plugins import ALGORITHMS

Part = Literal["algorithm", "env", "trackers"]
PARTS: tuple[Part, ...] = ("algorithm", "env", "trackers")
# Gymnasium's wrappers take no text that they import or open, except for this one, which writes where it is told to.
HARMLESS_WRAPPERS = {*gymnasium.wrappers.__all__, FEEDBACK} - {"RecordVideo"}
# Text that could be a module, a file or an address. highway-env imports such an argument, and MuJoCo loads one.
_REFERENCE = re.compile(r"[:/\\]|\w\.\w")


@dataclass(frozen=True)
class Named:
    """One thing that a config names. `key` is the setting that holds it."""

    key: str
    text: str
    module: str = ""  # that would be imported for it
    context: str = ""  # what else must be the same for an earlier launch to vouch for it
    variable: bool = False

    def __str__(self) -> str:
        if self.variable:
            return f"{self.key}: the environment variable {self.text!r}"
        return f"{self.key}: {redacted({self.key: self.text})[self.key]!r}"


def named_by(settings: Settings) -> list[Named]:
    tree = msgspec.to_builtins(settings, builtin_types=TOML_TIMES)
    found = list(named_by_algorithm(settings.algorithm))
    for task in settings.env.each():
        found += _named_by_task(task.name, task.kwargs)
    for wrapper in map(_as_table, tree["env"]["wrappers"]):
        name = wrapper["name"]
        if name not in HARMLESS_WRAPPERS:
            found.append(Named("env.wrappers", name, name.rpartition(":")[0]))
        found += _named_by_arguments("env.wrappers", name, wrapper["kwargs"])
    for tracker in map(_as_table, tree["trackers"]):
        # Its arguments say where the run's figures go, with this user's login.
        arguments = json.dumps(redacted(tracker["kwargs"]), sort_keys=True, default=str)
        found.append(Named("trackers", tracker["name"], tracker["name"].rpartition(":")[0], arguments))
        found += _named_by_arguments("trackers", tracker["name"], tracker["kwargs"])
    return found


def named_by_algorithm(settings: Mapping[str, Any]) -> Iterator[Named]:
    for key, value in leaves(settings, "algorithm"):
        if isinstance(value, str) and ":" in value and value not in ALGORITHMS.values():
            yield Named(key, value, value.partition(":")[0])
    yield from _named_by_arguments("algorithm", str(settings.get("name")), settings)


def _as_table(entry: Any) -> dict[str, Any]:
    return {"name": entry, "kwargs": {}} if isinstance(entry, str) else dict(entry)


def _named_by_task(name: str, kwargs: Mapping[str, Any]) -> Iterator[Named]:
    kind, rest = kind_of(name), without_prefix(name)
    registered = kind is Kind.REGISTERED
    if kind is Kind.PETTINGZOO:
        # It is looked for among all modules first, and then in PettingZoo's packages.
        module = rest.strip().replace("/", ".")
        registered = ":" not in rest and (module.startswith(("pettingzoo.", "mpe2.")) or not origin(module))
        if not registered:
            yield Named("env.id", name, module)
    elif kind is Kind.OWN:
        yield Named("env.id", name, name.rpartition(":")[0])
    yield from _named_by_arguments("env.kwargs", name, kwargs, references=registered)


def _named_by_arguments(
    key: str, receiver: str, arguments: Mapping[str, Any], references: bool = False
) -> Iterator[Named]:
    """The variables that are passed to `receiver`, and with `references` the text that it might import or open.

    Beside a variable such text always counts, as it may be the address to which the variable is sent.
    """
    values = list(leaves(arguments, key))
    references = references or any(is_variable(value) for _, value in values)
    for own_key, value in values:
        if is_variable(value):
            yield Named(own_key, str(value[VARIABLE]), context=receiver, variable=True)
        elif references and isinstance(value, str) and _REFERENCE.search(value):
            yield Named(own_key, value, context=receiver)


def origin(module: str) -> str:
    """The file or folder of the top-level package of `module`, or "" if there is none. Nothing is imported."""
    top = module.partition(".")[0]
    if top == "__main__":
        return top
    try:
        spec = importlib.util.find_spec(top) or PathFinder.find_spec(top, [str(Path.cwd())])
    except (ImportError, ValueError):  # the name is malformed, or its module was made at run time
        return ""
    if spec is None:
        return ""
    return spec.origin or next(iter(spec.submodule_search_locations or ()), "")
