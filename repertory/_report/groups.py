"""Reads runs for a report, and groups those that differ only in their seed."""

import colorsys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from protocol.formats.run_folder import RunFolder, RunStatus
from protocol.secrets import redacted
from repertory._launch.stored_run import open_run
from repertory._views.chart import COLOURS
from repertory._views.history import History

MAX_LABEL = 90  # characters


@dataclass(frozen=True)
class RecordedRun:
    """What a report shows of one run. `settings` maps dotted keys to their values as text."""

    folder: RunFolder
    status: RunStatus
    history: History
    settings: dict[str, str]

    @staticmethod
    def read(folder: RunFolder) -> "RecordedRun":
        config = redacted(open_run(folder.path).config)
        settings = dict(flatten(config))
        if isinstance(tasks := config.get("env", {}).get("id"), list):
            settings["env.id"] = ", ".join(map(str, tasks))
        return RecordedRun(folder, folder.status(), History(folder), settings)

    @property
    def name(self) -> str:
        return self.folder.name


@dataclass(frozen=True)
class Group:
    """Runs whose settings are equal but for the seed."""

    label: str
    colour: str
    runs: list[RecordedRun]
    settings: dict[str, str]  # without the seed


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield each setting of a nested config as its dotted key and its value as text."""
    for key, value in tree.items():
        if isinstance(value, Mapping) and value.keys() == {"start", "end", "over"}:
            start, end, over = value["start"], value["end"], value["over"]
            yield prefix + key, str(start) if start == end else f"{start} to {end} over {over}"
        elif isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, str(value) if isinstance(value, str | float) else msgspec.json.encode(value).decode()


def differing(settings: Sequence[Mapping[str, str]]) -> list[str]:
    """The keys whose value is not the same in all of these settings."""
    keys = sorted({key for one in settings for key in one})
    return [key for key in keys if len({one.get(key) for one in settings}) > 1]


def group_runs(runs: Sequence[RecordedRun]) -> list[Group]:
    """Each group is labelled by the settings that set it apart, or where those are many, by its first run."""
    members: dict[tuple[tuple[str, str], ...], list[RecordedRun]] = {}
    for run in runs:
        members.setdefault(tuple(sorted(item for item in run.settings.items() if item[0] != "seed")), []).append(run)
    settings = [dict(items) for items in members]
    keys = differing(settings)
    labels = [", ".join(f"{key} = {one.get(key, 'unset')}" for key in keys) for one in settings]
    if not keys or max(map(len, labels)) > MAX_LABEL:
        labels = [first.name + (f" and {len(more)} more" if more else "") for first, *more in members.values()]
    return [
        Group(labels[index], _colour(index), group, settings[index]) for index, group in enumerate(members.values())
    ]


def _colour(index: int) -> str:
    """After the palette, hues a golden angle apart, which never repeat."""
    if index < len(COLOURS):
        return COLOURS[index]
    channels = colorsys.hls_to_rgb(index * 0.381966 % 1, (0.3, 0.45, 0.6)[index % 3], 0.7)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)
