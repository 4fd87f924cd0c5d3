"""Writes settings.md from the settings' declarations: python docs/generate_settings.py"""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import tomli_w
from msgspec import inspect

from deploy.cluster.spec import ClusterSpec, Host
from protocol.settings import Schedule, Settings
from protocol.tables import Field, TableSpec
from repertory.algorithms.alphazero import AlphaZeroSettings
from repertory.algorithms.dqn import DQNSettings
from repertory.algorithms.impala import ImpalaSettings
from repertory.algorithms.magic import MagicSettings
from repertory.algorithms.mpv import MPVSettings
from repertory.algorithms.muzero import MuZeroSettings
from repertory.networks.bodies import BodySettings
from repertory.search.loop import SearchSettings

INTRODUCTION = """# Settings

A config file is TOML in UTF-8, of at most 1 MiB. It may start from a preset, and `repertory presets NAME` prints one.

```toml
preset = "rainbow-minatar"

[env]
id = "MinAtar/Asterix-v1"

[learner]
learning_rate = { start = 1e-3, end = 0, over = 0.5 }
```

`--set learner.batch_size=64` changes one key. A count may be written `1e6` or `1_000_000`. A *schedule* is a number, or
a table that moves in a straight line from `start` to `end` during the share `over` of the run's budget.

`python docs/generate_settings.py` writes this page from the declarations in the code.
"""
ALGORITHMS = {
    "dqn": (DQNSettings, "It has [the body's](#body) too. With the defaults it is plain DQN with a target network."),
    "alphazero": (AlphaZeroSettings, "It has [the search's](#search) too. [games.md](games.md) explains them."),
    "mpv": (MPVSettings, "It has AlphaZero's too, where the body is the small network's."),
    "muzero": (MuZeroSettings, "It has [the search's](#search) too. [muzero.md](muzero.md) explains them."),
    "impala": (ImpalaSettings, "It has [the body's](#body) too. [impala.md](impala.md) explains them."),
    "magic": (MagicSettings, "[planners.md](planners.md) explains them."),
}
TABLES = "The keys of each `[tables.NAME]` in the file that `repertory serve` takes.\n"
FIELDS = 'Each of `fields` is declared like `fields.obs = { dtype = "uint8", shape = [84, 84] }`.\n'


def default_of(field: inspect.Field) -> str:
    if field.required:
        return "required"
    value = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
    if value is None:
        return ""
    if isinstance(value, Schedule):
        moving = f"{value.start:g} to {value.end:g} over {value.over:g}"
        return f"schedule: {f'{value.start:g}' if value.start == value.end else moving}"
    if isinstance(value, tuple | dict):
        return f"`{msgspec.json.encode(value).decode()}`"
    return f"`{tomli_w.dumps({'x': value})[4:-1]}`"


def table(kind: type, omit: tuple[str, ...] = ()) -> Iterator[str]:
    yield "| Key | Default | Meaning |\n|---|---|---|"
    for field in inspect.type_info(kind).fields:
        if isinstance(field.type, inspect.Metadata) and field.name not in omit:
            meaning, inner = field.type.extra_json_schema["description"], field.type.type
            if isinstance(inner, inspect.LiteralType) and len(inner.values) < 5:
                meaning += f" One of {', '.join(f'`{value}`' for value in inner.values)}."
            yield f"| `{field.name}` | {default_of(field)} | {meaning} |"
    yield ""


def page() -> str:
    lines = [INTRODUCTION, "## Top level\n", *table(Settings)]
    for field in inspect.type_info(Settings).fields:
        if isinstance(field.type, inspect.StructType):
            lines += [f"## [{field.name}]\n", *table(field.type.cls)]
    for name, (kind, remark) in ALGORITHMS.items():
        shown = kind.__base__.__struct_fields__
        lines += [f"## [algorithm]: {name}\n", f'The settings of `name = "{name}"`. {remark}\n', *table(kind, shown)]
    lines += ["## Body\n", "In `[algorithm]`, for DQN and IMPALA.\n", *table(BodySettings)]
    lines += ["## Search\n", "In `[algorithm]`, for each one that searches.\n", *table(SearchSettings)]
    lines += ["## Cluster\n", "The keys of [CLUSTER.toml](clusters.md).\n", *table(ClusterSpec)]
    lines += ["The keys of a host that is given as a table.\n", *table(Host)]
    return "\n".join([*lines, "## Tables\n", TABLES, *table(TableSpec), FIELDS, *table(Field)])


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")
