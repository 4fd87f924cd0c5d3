"""`repertory report`: one HTML file that needs no network and runs no script."""

import base64
import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from html import escape
from pathlib import Path
from typing import Any

import msgspec

from actors.evaluation.video import save_video
from protocol.errors import InputError
from protocol.formats.files import write_atomically
from protocol.formats.metrics import format_score
from protocol.formats.run_folder import RunFolder, RunStatus
from repertory._commands.eval import record_episode
from repertory._launch.config import read_toml
from repertory._views.chart import COLOURS, Chart, Curve, Mark, to_svg
from repertory._views.history import History

EVENTS = {"restart": "{role} restarted", "scale": "scaled to {actors} actors", "resume": "resumed"}
MAX_EVENTS = 200  # listed, and marked, for each run
HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1f2937; background: #fff }
body { max-width: 1160px; margin: 1.5em auto; padding: 0 1em }
h1 { font-size: 1.5em; overflow-wrap: anywhere } h2 { font-size: 1.1em; margin: 1.6em 0 .4em }
.panels { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)); gap: .5em 1.5em }
.wide { overflow-x: auto } table { border-collapse: collapse }
td, th { padding: .2em 1.5em .2em 0; text-align: left; vertical-align: top; border-bottom: 1px solid #e5e7eb }
figure { margin: 0 } img { max-width: 100%; border: 1px solid #e5e7eb } summary { cursor: pointer; margin-top: 1em }
</style>"""


@dataclass(frozen=True)
class _Run:
    """What the report shows of one run. `settings` maps dotted keys to their values as text."""

    name: str
    colour: str
    folder: RunFolder
    status: RunStatus
    history: History
    settings: dict[str, str]

    @property
    def label(self) -> str:
        return f'<span style="color: {self.colour}">■</span> {escape(self.name)}'

    def events(self) -> list[Mark]:
        """The run's most recent restarts, scalings and resumes, in order of time."""
        marks = []
        for kind, template in EVENTS.items():
            for row in self.history.rows.get((kind, ""), ()):
                marks.append(Mark(row["seconds"] / 60, template.format(**row), self.colour))
        return sorted(marks)[-MAX_EVENTS:]


def write_report(paths: Sequence[Path]) -> Path:
    """Write report.html in the first run's folder, with the curves of all runs overlaid. Returns its path."""
    folders = [RunFolder.open(path) for path in paths]
    runs = [
        _Run(str(path), colour, folder, folder.status(), History(folder), dict(_flatten(read_toml(folder.config))))
        for path, folder, colour in zip(paths, folders, itertools.cycle(COLOURS))
    ]
    title = escape(", ".join(run.name for run in runs))
    parts = [HEAD, f"<title>{title}</title><h1>{title}</h1>", _summary(runs)]
    for heading, charts in _charts(runs):
        parts += [f"<h2>{heading}</h2>", _panels([to_svg(chart) for chart in charts])]
    parts += [*_events(runs), "<h2>An episode of the latest weights</h2>", _panels([_episode(run) for run in runs])]
    page = folders[0].path / "report.html"
    write_atomically(page, "\n".join([*parts, *_settings(runs), "</html>\n"]).encode(errors="replace"))
    return page


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield each setting of a nested config as its dotted key and its value as text."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, str(value) if isinstance(value, str | float) else msgspec.json.encode(value).decode()


def _panels(panels: Sequence[str]) -> str:
    return f'<div class="panels">{"".join(panels)}</div>'


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """An HTML table. The caller must have escaped the cells."""
    lines = ["".join(f"<th>{cell}</th>" for cell in head)]
    for row in rows:
        lines.append("".join(f"<td>{cell}</td>" for cell in row))
    return f'<div class="wide"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def _summary(runs: Sequence[_Run]) -> str:
    rows = []
    for run in runs:
        status = run.status
        settings = run.settings
        cells = [settings.get("algorithm.name", ""), settings.get("env.id", ""), status.state]
        cells.append("" if status.score is None else format_score(status.score))
        cells.append(str(timedelta(seconds=round(status.seconds))))
        rows.append([run.label, *map(escape, cells), f"{status.env_steps:,}", f"{status.updates:,}"])
    return _table(["Run", "Algorithm", "Environment", "State", "Last evaluation", "Time", "Steps", "Updates"], rows)


def _charts(runs: Sequence[_Run]) -> Iterator[tuple[str, list[Chart]]]:
    """Yield each section's heading and charts: scores, losses and throughput."""
    tasks = list(dict.fromkeys(task for run in runs for task in run.history.tasks()))
    marks = [mark for run in runs for mark in run.events()]

    def chart(title: str, task: str, y: str) -> Chart:
        curves = [Curve(run.name, run.colour, run.history.points("learner", task, "minutes", y)) for run in runs]
        return Chart(f"{task} {title}".strip(), "minutes", curves, marks)

    scores = []
    for task, (x, axis) in itertools.product(tasks, (("env_steps", "environment steps"), ("minutes", "minutes"))):
        by_title: dict[str, list[Curve]] = {}  # an Elo and a return share no axis
        for run in runs:
            if task not in run.history.tasks():
                continue
            title, points = run.history.scores(task, x)
            by_title.setdefault(f"{task} {title}".strip(), []).append(Curve(run.name, run.colour, points))
        scores += [Chart(title, axis, curves, marks if x == "minutes" else ()) for title, curves in by_title.items()]
    yield "Score", scores
    losses = dict.fromkeys((task, name) for run in runs for task in tasks for name in run.history.losses(task))
    yield "Losses", [chart(name, task, name) for task, name in losses]
    yield "Throughput", [chart(f"{what.title()} a second", "", f"{what}_per_second") for what in ("steps", "updates")]


def _events(runs: Sequence[_Run]) -> Iterator[str]:
    if rows := [[f"{mark.x:.2f}", run.label, escape(mark.text)] for run in runs for mark in run.events()]:
        yield f"<details><summary>Dashed lines mark restarts and scaling: {len(rows)}</summary>"
        yield f"{_table(['Minute', 'Run', 'Event'], rows)}</details>"


def _episode(run: _Run) -> str:
    """A figure with one episode of the latest weights, as an embedded GIF."""
    try:
        recording = record_episode(run.folder.path, "latest", seed=0)
    except InputError as error:
        return f"<figure>{run.label}: nothing could be recorded: {escape(str(error))}</figure>"
    file = io.BytesIO()
    save_video(recording, file)
    image = f'<img alt="A recorded episode" src="data:image/gif;base64,{base64.b64encode(file.getvalue()).decode()}">'
    return f"<figure>{image}<figcaption>{run.label}: {escape(recording.caption)}</figcaption></figure>"


def _settings(runs: Sequence[_Run]) -> Iterator[str]:
    """Yield a table of the settings that differ between the runs, and a collapsed table of all settings."""
    keys = sorted({key for run in runs for key in run.settings})
    rows = [[escape(key), *(escape(run.settings.get(key, "")) for run in runs)] for key in keys]
    head = ["Setting", *(run.label for run in runs)]
    if len(runs) > 1:
        yield f"<h2>Settings that differ</h2>{_table(head, [row for row in rows if len(set(row[1:])) > 1])}"
    yield f"<details><summary>All settings</summary>{_table(head, rows)}</details>"
