"""A sweep's stored base config: whether a command repeats it, and the configs of the trials that are built from it.

Presets and defaults may have changed since the sweep began. They must neither refuse its command nor reach its trials.
"""

import tomllib
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from protocol.formats.run_folder import config_text
from protocol.process.variables import with_variables
from protocol.secrets import redacted
from protocol.settings import Schedule, Settings
from repertory._launch.config import PRESETS, Tree, config_path, convert, read_config, read_settings, settings_by_origin
from repertory._launch.defaults import choose_preset
from repertory._launch.plugins import allow_users_modules, find_algorithm
from repertory._sweep.folder import Given, SweepFile


def config_tree(settings: Settings, masked: bool = False) -> Tree:
    """The settings as the parsed contents of a config.toml, or `masked`, without their secrets."""
    return tomllib.loads(config_text(settings, masked))


def algorithm_settings(settings: Settings) -> Tree:
    """The validated settings of the algorithm, with its defaults for those that are missing."""
    given = dict(settings.algorithm)
    name = str(given.pop("name"))
    allow_users_modules(name)
    return dict(
        msgspec.to_builtins(convert(with_variables(given), find_algorithm(name).settings_type, "algorithm")), name=name
    )


def given_by(source: str | None, changes: Mapping[str, Any]) -> Given:
    """The preset and the settings that a command names, on its line or in its config file."""
    preset = ""
    if source is not None:
        path = config_path(source)
        preset = path.stem if path.parent == PRESETS else str(read_config(path).get("preset", ""))
    return Given(preset, sorted(key for key, _ in _leaves(own_settings(source, changes))))


def own_settings(source: str | None, changes: Mapping[str, Any]) -> Tree:
    """The settings that a command gives, beyond those of its preset, by dotted key."""
    _, own = settings_by_origin(source or {}, changes)
    return {key: value for key, value in own.items() if key != "format"}


def difference(stored: SweepFile, source: str | None, changes: Mapping[str, Any]) -> str:
    """What the sweep has that this command does not, such as "another seed". Empty if the command repeats it."""
    own = own_settings(source, changes)
    if stored.given is None:  # its preset is not recorded, but what it trains is
        preset, _ = settings_by_origin(source or choose_preset({}, changes), changes)
        own = {key: preset[key] for key in ("algorithm.name", "env.id") if key in preset} | own
    else:
        given = given_by(source, changes)
        if given.preset != stored.given.preset:
            return f"the preset {stored.given.preset}" if stored.given.preset else "no preset"
        for key in stored.given.keys:
            if not any(f"{key}.".startswith(f"{one}.") or one.startswith(f"{key}.") for one in given.keys):
                return f"its own {key}"
    base = read_settings(stored.base)
    wanted = read_settings(config_tree(base), own)
    if wanted.algorithm["name"] != base.algorithm["name"]:
        return "another algorithm.name"
    before, after = _texts(base), _texts(wanted)
    return next((f"another {key}" for key in before | after if before.get(key) != after.get(key)), "")


def _texts(settings: Settings) -> dict[str, str]:
    """Each validated setting by its dotted key. As text, so that nan equals nan."""
    tree = config_tree(settings) | {"algorithm": algorithm_settings(settings)}
    return {key: repr(value) for key, value in _leaves(redacted(tree))}


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of a nested config with its dotted key. A constant schedule is one number."""
    for name, value in tree.items():
        if not isinstance(value, Mapping):
            yield prefix + name, value
        elif value.keys() == set(Schedule.__struct_fields__) and value["start"] == value["end"]:
            yield prefix + name, value["start"]
        else:
            yield from _leaves(value, f"{prefix}{name}.")


def rebased(base: Tree, before: Tree, after: Tree) -> Tree:
    """`base`, with the differences between what today's defaults give for its own values and for a trial's.

    They are the trial's values and what follows from those, as `evaluation.every` does from `stop.steps`.
    """
    tree = _patched(base, before, after)
    if before["algorithm"].get("name") != after["algorithm"].get("name"):
        tree["algorithm"] = after["algorithm"]  # the base has no settings of this algorithm
    return tree


def _patched(base: Tree, before: Tree, after: Tree) -> Tree:
    tree = {name: value for name, value in base.items() if name in after or name not in before}
    for name, value in after.items():
        if all(isinstance(one.get(name), dict) for one in (base, before, after)):
            tree[name] = _patched(base[name], before[name], value)
        elif name not in before or repr(before[name]) != repr(value):
            tree[name] = value
    return tree
