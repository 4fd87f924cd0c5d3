"""The report's charts, as the traces that plotly.js draws. report.js adds the layout and the controls."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np

from protocol.transport.packing import Array
from repertory._report.groups import Group, RecordedRun
from repertory._views.aggregate import MAX_POINTS, combine
from repertory._views.chart import thinned

Trace = dict[str, Any]

AXES = ("env_steps", "minutes", "step")  # a row's `step` counts updates
EVENTS = {"restart": "{role} restarted", "scale": "scaled to {actors} actors", "resume": "resumed"}
POINT = "<br>%{y:.5~g} at %{x:,.6~r}"  # the line of a tooltip that gives the value under the pointer
MAX_EVENTS = 200  # listed, and marked, for each run


class Figure(NamedTuple):
    title: str
    traces: dict[str, list[Trace]]  # for each of AXES. A trace's `meta` has the index of its group, and its kind


class Event(NamedTuple):
    minutes: float
    env_steps: int
    step: int
    text: str


def events(run: RecordedRun) -> list[Event]:
    """The run's most recent restarts, scalings and resumes, in order of time."""
    found = [
        Event(row["seconds"] / 60, row["env_steps"], row["step"], template.format(**row))
        for kind, template in EVENTS.items()
        for row in run.history.rows.get((kind, ""), ())
    ]
    return sorted(found)[-MAX_EVENTS:]


def sections(groups: Sequence[Group]) -> Iterator[tuple[str, list[Figure]]]:
    """Yield each section's heading and figures: scores, all that the learner records, and throughput."""
    runs = [run for group in groups for run in group.runs]

    def learner_figure(title: str, task: str, key: str) -> Figure:
        curves = {x: {run.name: run.history.points("learner", task, x, key) for run in runs} for x in AXES}
        return _figure(f"{task} {title}".strip(), groups, curves)

    scores: dict[str, dict[str, dict[str, Array]]] = {}  # by title, as an Elo and a return share no axis
    for run in runs:
        for task in run.history.tasks():
            for x in AXES:
                title, points = run.history.scores(task, x)
                scores.setdefault(f"{task} {title}".strip(), {}).setdefault(x, {})[run.name] = points
    yield "Score", [_figure(title, groups, curves, is_score=True) for title, curves in scores.items()]
    recorded = [(task, name) for run in runs for task in run.history.tasks() for name in run.history.names(task)]
    for heading in ("Training episodes", "Losses", "Diagnostics"):
        own = [(task, name) for task, name in dict.fromkeys(recorded) if _heading_of(name) == heading]
        yield heading, [learner_figure(name, task, name) for task, name in own]
    rates = ("steps", "updates")
    yield "Throughput", [learner_figure(f"{what.title()} a second", "", f"{what}_per_second") for what in rates]


def _heading_of(name: str) -> str:
    """The section that plots a value of the learner's, if any."""
    if name in ("mean_return", "success", "episode_length"):
        return "Training episodes"
    if name in ("first_return", "std_return", "best_return", "steps_per_second", "updates_per_second"):
        return ""
    return "Losses" if name.endswith("loss") else "Diagnostics"


def _figure(
    title: str, groups: Sequence[Group], curves: Mapping[str, Mapping[str, Array]], is_score: bool = False
) -> Figure:
    """`curves` holds [points, 3] by axis and by run name, as `History.points` gives them."""
    traces: dict[str, list[Trace]] = {x: [] for x in AXES}
    for x, by_run in curves.items():
        for index, group in enumerate(groups):
            drawn = [(run, _ordered(by_run[run.name])) for run in group.runs if len(by_run.get(run.name, ()))]
            if drawn:
                for kind, trace in (*_curves(group, drawn, is_score), *_marks(group, x)):
                    traces[x].append({"mode": "lines", "meta": {"group": index, "kind": kind}} | trace)
    return Figure(title, traces)


def _ordered(points: Array) -> Array:
    return thinned(points[np.argsort(points[:, 0], kind="stable")], MAX_POINTS)


def _curves(group: Group, drawn: Sequence[tuple[RecordedRun, Array]], is_score: bool) -> Iterator[tuple[str, Trace]]:
    """Yield the kind and trace of a group's band and its line. For a score, also those of each seed's thin line."""
    label = _tip(group.label) + POINT
    details = {}
    if len(drawn) == 1:
        x, y, spread = drawn[0][1].T
        low, high = y - spread, y + spread
    else:
        # The weights of a finished run no longer change, so its score stands while the other seeds go on.
        held = [is_score and run.status.state == "finished" for run, _ in drawn]
        x, y, low, high, counts = combine([points for _, points in drawn], held)
        if (counts > 1).all():  # curves that do not overlap have no interval
            details = {"customdata": np.stack([low, high, counts], axis=1).tolist()}
            label += "<br>95% interval %{customdata[0]:.4~g} to %{customdata[1]:.4~g}, %{customdata[2]} runs"
    if (low < high).any():
        edge = {"x": x.tolist(), "line": {"width": 0}, "hoverinfo": "skip"}
        yield "band", edge | {"y": low.tolist()}
        yield "band", edge | {"y": high.tolist(), "fill": "tonexty", "fillcolor": f"{group.colour}26"}
    if is_score and len(drawn) > 1:
        for run, points in drawn:
            tip = _tip(run.name) + POINT
            yield "seed", _line(points[:, 0], points[:, 1], group.colour, 1, tip) | {"opacity": 0.35}
    yield "line", _line(x, y, group.colour, 2, label) | details


def _line(x: Array, y: Array, colour: str, width: int, tip: str) -> Trace:
    return {
        "x": x.tolist(),
        "y": y.tolist(),
        "mode": "lines" if len(x) > 1 else "markers",
        "line": {"color": colour, "width": width},
        "hovertemplate": f"{tip}<extra></extra>",
    }


def _marks(group: Group, axis: str) -> Iterator[tuple[str, Trace]]:
    """Yield one trace with a dotted vertical line for each event, on a second y axis that runs from 0 to 1."""
    marks = [(getattr(event, axis), f"{run.name}: {event.text}") for run in group.runs for event in events(run)]
    if marks:
        trace = {
            "x": [value for x, _ in marks for value in (x, x, x, None)],
            "y": [0, 0.5, 1, None] * len(marks),
            "hovertemplate": [f"{_tip(text)}<extra></extra>" for _, text in marks for _ in range(4)],
            "line": {"color": group.colour, "width": 1, "dash": "dot"},
            "yaxis": "y2",
        }
        yield "event", trace


def _tip(text: str) -> str:
    """Keep a user's text as text in a tooltip, where plotly reads some HTML tags and `%{...}`."""
    return escape(text, quote=False).replace("%", "&#37;")
