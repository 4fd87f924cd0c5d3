"""Writes settings.md from the settings' declarations: python docs/generate_settings.py"""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import tomli_w
from msgspec import inspect

from deploy.cluster.spec import ClusterSpec, Host
from protocol.settings import Schedule, Settings
from protocol.tables import Field, TableSpec
from repertory._launch.defaults import toml_value
from repertory._launch.plugins import find_algorithm
from repertory.algorithms.alphazero import AlphaZeroSettings
from repertory.algorithms.bc import BCSettings
from repertory.algorithms.dqn import DQNSettings
from repertory.algorithms.impala import ImpalaSettings
from repertory.algorithms.magic import MagicSettings
from repertory.algorithms.mpv import MPVSettings
from repertory.algorithms.muzero import MuZeroSettings
from repertory.algorithms.ppo import PPOSettings
from repertory.algorithms.r2d2 import R2D2Settings
from repertory.algorithms.sac import SACSettings
from repertory.algorithms.self_play import SelfPlaySettings
from repertory.networks.bodies import BodySettings
from repertory.search.loop import SearchSettings

INTRODUCTION = """# Settings

A config file is TOML in UTF-8, of at most 1 MiB. It may start from a preset, and `repertory presets NAME` prints one.
Without a preset or `algorithm.name`, it gets [the algorithm that suits its environment](general.md). A key that nobody
sets has the algorithm's default, where its section below lists one, and otherwise that of its own table.

```toml
preset = "rainbow-minatar"

[env]
id = "MinAtar/Asterix-v1"

[learner]
learning_rate = { start = 1e-3, end = 0, over = 0.5 }
```

`--set learner.batch_size=64` changes one key. A count may be written `1e6` or `1_000_000`. A *schedule* is a number, or
a table that moves in a straight line from `start` to `end` during the fraction `over` of the run's budget.
If you name another algorithm than the preset's, the preset's settings that it does not have are left out, and the log
lists them.

`python docs/generate_settings.py` writes this page from the declarations in the code.
"""
ALSO_BODY = "The [body settings](#body) also apply."
ALSO_SEARCH = "The [search settings](#search) also apply."
ALGORITHMS = {
    "ppo": (PPOSettings, f"{ALSO_BODY} [general.md](general.md#ppo) explains the algorithm."),
    "self-play": (SelfPlaySettings, "PPO's also apply. [self-play.md](self-play.md) explains the algorithm."),
    "sac": (SACSettings, f"{ALSO_BODY} [general.md](general.md#sac) explains the algorithm."),
    "dqn": (DQNSettings, f"{ALSO_BODY} [dqn.md](dqn.md) explains the algorithm."),
    "r2d2": (
        R2D2Settings,
        "DQN's also apply, with `chunk_length` for the steps of a [sequence](dqn.md#recurrent-dqn).",
    ),
    "bc": (BCSettings, f"{ALSO_BODY} [datasets.md](datasets.md#behaviour-cloning) explains the algorithm."),
    "alphazero": (AlphaZeroSettings, f"{ALSO_SEARCH} [games.md](games.md) explains the algorithm."),
    "mpv": (MPVSettings, "AlphaZero's also apply, with `body`, `blocks` and `width` for the small network."),
    "muzero": (MuZeroSettings, f"{ALSO_SEARCH} [muzero.md](muzero.md) explains the algorithm."),
    "impala": (ImpalaSettings, f"{ALSO_BODY} [impala.md](impala.md) explains the algorithm."),
    "magic": (MagicSettings, "`muon` applies to the critic only. [planners.md](planners.md) explains the algorithm."),
}
MAX_LISTED_CHOICES = 4
TABLES = "The keys of each `[tables.NAME]` in the file that `repertory serve` takes.\n"
FIELDS = 'Each of `fields` is declared like `fields.obs = { dtype = "uint8", shape = [84, 84] }`.\n'


def default_of(field: inspect.Field) -> str:
    """The text of a setting's "Default" cell."""
    if field.required:
        return "required"
    value = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
    if value is None:
        return ""
    if isinstance(value, Schedule):
        if value.start == value.end:
            return f"schedule: {value.start:g}"
        return f"schedule: {value.start:g} to {value.end:g} over {value.over:g}"
    if isinstance(value, tuple | dict):
        return f"`{msgspec.json.encode(value).decode()}`"
    as_toml = tomli_w.dumps({"key": value}).removeprefix("key = ").rstrip()
    return f"`{as_toml}`"


def table(settings_type: type, omit: tuple[str, ...] = ()) -> Iterator[str]:
    """The lines of a Markdown table, with a row for each field that has a description and is not in `omit`."""
    yield "| Key | Default | Meaning |\n|---|---|---|"
    for field in inspect.type_info(settings_type).fields:
        if not isinstance(field.type, inspect.Metadata) or field.name in omit:
            continue
        meaning = field.type.extra_json_schema["description"]
        value_type = field.type.type
        if isinstance(value_type, inspect.LiteralType) and len(value_type.values) <= MAX_LISTED_CHOICES:
            choices = ", ".join(f"`{value}`" for value in value_type.values)
            meaning += f" One of {choices}."
        yield f"| `{field.name}` | {default_of(field)} | {meaning} |"
    yield ""


def own_defaults(algorithm: str) -> Iterator[str]:
    for key, value in sorted(find_algorithm(algorithm).defaults.items()):
        yield f"`{key} = {toml_value(value)}`"


def page() -> str:
    lines = [INTRODUCTION, "## Top level\n", *table(Settings)]
    for field in inspect.type_info(Settings).fields:
        if isinstance(field.type, inspect.StructType):
            lines += [f"## [{field.name}]\n", *table(field.type.cls)]
    for name, (settings_type, remark) in ALGORITHMS.items():
        inherited = settings_type.__base__.__struct_fields__  # these have a table of their own
        lines += [f"## [algorithm]: {name}\n", f'The settings of `name = "{name}"`. {remark}\n']
        lines += table(settings_type, omit=inherited)
        lines += [f"Its defaults for other settings: {', '.join(own_defaults(name))}.\n"]
    lines += ["## Body\n", "In `[algorithm]`, for the algorithms that refer to it above.\n", *table(BodySettings)]
    lines += ["## Search\n", "In `[algorithm]`, for AlphaZero, MPV and MuZero.\n", *table(SearchSettings)]
    lines += ["## Cluster\n", "The keys of [CLUSTER.toml](clusters.md).\n", *table(ClusterSpec)]
    lines += ["The keys of a host that is given as a table.\n", *table(Host)]
    lines += ["## Tables\n", TABLES, *table(TableSpec), FIELDS, *table(Field)]
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")
