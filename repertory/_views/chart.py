"""A line chart, laid out once and painted as SVG or PNG.

A plotting library would add seconds to each run's end, and a font cache to the user's home.
"""

import html
import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from protocol.transport.packing import Array

WIDTH, HEIGHT = 560, 300  # pixels
LEFT, RIGHT, TOP, BOTTOM = 58, 20, 32, 44  # margins around the plot area
MAX_POINTS = 400
COLOURS = ("#2563eb", "#dc2626", "#059669", "#d97706", "#7c3aed", "#0891b2", "#db2777", "#4b5563")
GRID, INK = "#e5e7eb", "#374151"


@dataclass(frozen=True)
class Curve:
    name: str
    colour: str
    points: Array  # [points, 3]: x, y, and the spread about y


class Mark(NamedTuple):
    """A dashed vertical line at `x` that marks an event, with `text` as its tooltip."""

    x: float
    text: str
    colour: str


@dataclass(frozen=True)
class Chart:
    title: str
    axis: str  # label of the x axis
    curves: Sequence[Curve]
    marks: Sequence[Mark] = field(default_factory=tuple)


class _Shape(NamedTuple):
    """One element to draw, in pixels from the top left corner. The SVG and PNG painters share these."""

    kind: Literal["line", "dashes", "band", "dot", "start", "middle", "end"]  # the last three are text alignments
    points: Sequence[tuple[float, float]]
    colour: str
    text: str = ""  # the text to draw, or the tooltip of a line or dot


def thinned(points: Array, limit: int) -> Array:
    """Downsample [points, columns] to at most `limit` points, by averaging neighbours."""
    return points if len(points) <= limit else np.array([part.mean(0) for part in np.array_split(points, limit)])


def short(value: float) -> str:
    """Format a number to four significant digits, such as 9500, 12.5k or 3M."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e4, "k")):
        if size <= abs(value) < 1e12:
            return f"{value / (1e3 if suffix == 'k' else size):.4g}{suffix}"
    return f"{value:.4g}"


def _ticks(low: float, high: float) -> Array:
    """Evenly spaced round numbers, from at most `low` to at least `high`."""
    if high - low <= 1e-6 * max(abs(low), abs(high), 1e-30):
        low, high = low - (abs(low) or 1) / 2, high + (abs(high) or 1) / 2
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if (high - low) / (factor * power) <= 6)
    return np.asarray(step * np.arange(math.floor(low / step), math.ceil(high / step) + 1))


def _shapes(chart: Chart) -> Iterator[_Shape]:
    """Lay out a chart: its title, grid, axis labels, marks and curves, in drawing order."""
    yield _Shape("start", [(LEFT, 18)], INK, chart.title)
    curves = [(curve, thinned(curve.points, MAX_POINTS).T) for curve in chart.curves if len(curve.points)]
    if not curves:
        yield _Shape("middle", [(WIDTH / 2, HEIGHT / 2)], INK, "Nothing is recorded yet")
        return
    x, y, spread = np.concatenate([columns for _, columns in curves], axis=1)
    x_ticks = _ticks(0, max([x.max(), *(mark.x for mark in chart.marks)]) or 1)
    y_ticks = _ticks((y - spread).min(), (y + spread).max())

    def to_pixels(xs: Sequence[float] | Array, ys: Sequence[float] | Array) -> list[tuple[float, float]]:
        columns = np.interp(xs, x_ticks[[0, -1]], (LEFT, WIDTH - RIGHT))
        rows = np.interp(ys, y_ticks[[0, -1]], (HEIGHT - BOTTOM, TOP))
        return list(zip(columns.tolist(), rows.tolist(), strict=True))

    for value in y_ticks:
        line = to_pixels(x_ticks[[0, -1]], [value] * 2)
        yield _Shape("line", line, GRID)
        yield _Shape("end", [(LEFT - 6, line[0][1] + 4)], INK, short(value))
    for value, (column, row) in zip(x_ticks, to_pixels(x_ticks, [y_ticks[0]] * len(x_ticks)), strict=True):
        yield _Shape("middle", [(column, row + 16)], INK, short(value))
    yield _Shape("middle", [((LEFT + WIDTH - RIGHT) / 2, HEIGHT - 8)], INK, chart.axis)
    for mark in chart.marks:
        yield _Shape("dashes", to_pixels([mark.x] * 2, y_ticks[[0, -1]]), mark.colour, mark.text)
    for curve, (x, y, spread) in curves:
        if spread.any():
            yield _Shape("band", to_pixels(x, y + spread) + to_pixels(x, y - spread)[::-1], curve.colour)
        yield _Shape("line" if len(x) > 1 else "dot", to_pixels(x, y), curve.colour, curve.name)


def to_svg(chart: Chart) -> str:
    parts = []
    for kind, points, colour, text in _shapes(chart):
        x, y = points[0]
        text = html.escape(text)
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        tip = f"<title>{text}</title>" if text else ""
        stroke = f'points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"'
        drawn = {
            "line": f"<polyline {stroke}>{tip}</polyline>",
            "dashes": f'<polyline {stroke} stroke-dasharray="3 4" pointer-events="stroke">{tip}</polyline>',
            "band": f'<polygon points="{path}" fill="{colour}" opacity="0.15"/>',
            "dot": f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}">{tip}</circle>',
        }
        parts.append(
            drawn.get(kind, f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{kind}" fill="{colour}">{text}</text>')
        )
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" font-size="12">{"".join(parts)}</svg>'


def to_png(chart: Chart, scale: int = 2) -> bytes:
    """Paint a chart at `scale` times its size, with a legend if it has several curves."""
    named = chart.curves if len(chart.curves) > 1 else []
    legend = [_Shape("start", [(LEFT, HEIGHT + 12 + 16 * row)], one.colour, one.name) for row, one in enumerate(named)]
    image = Image.new("RGB", (WIDTH * scale, (HEIGHT + 16 * len(legend) + 4) * scale), "white")
    draw = ImageDraw.Draw(image, "RGBA")
    font = ImageFont.load_default(12 * scale)
    for kind, points, colour, text in (*_shapes(chart), *legend):
        points = [(x * scale, y * scale) for x, y in points]
        if kind in ("line", "dashes"):
            draw.line(points, colour, scale + 1 if kind == "line" else 1, "curve")
        elif kind == "band":
            draw.polygon(points, (*ImageColor.getrgb(colour), 38))
        elif kind == "dot":
            draw.circle(points[0], 3 * scale, colour)
        else:
            draw.text(points[0], text, colour, font, {"start": "ls", "middle": "ms", "end": "rs"}[kind])
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
