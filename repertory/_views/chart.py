"""Paints scores.png with Pillow, and thins and formats numbers for all views.

Every run ends by drawing this one chart. A plotting library would add seconds to that, and a font cache to the user's
home. The report's charts are plotly's: see _report/figures.py.
"""

import io
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from protocol.transport.packing import Array

WIDTH, HEIGHT = 1120, 600  # pixels, without the legend
LEFT, RIGHT, TOP, BOTTOM = 116, 40, 64, 88  # margins around the plot area
LINE = 32  # the height of a line of text
MAX_POINTS = 400
COLOURS = ("#2563eb", "#dc2626", "#059669", "#d97706", "#7c3aed", "#0891b2", "#db2777", "#4b5563")
GRID, INK = "#e5e7eb", "#374151"


def thinned(points: Array, limit: int) -> Array:
    """Downsample [points, columns] to at most `limit` points, by averaging neighbours."""
    if len(points) <= limit:
        return points
    edges = np.arange(limit + 1) * len(points) // limit
    return np.asarray(np.add.reduceat(points, edges[:-1]) / np.diff(edges)[:, None])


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


def to_png(title: str, axis: str, curves: Mapping[str, Array]) -> bytes:
    """Paint curves of [points, 3]: x, y, and the spread about y. Several get a legend of their names."""
    drawn = {name: thinned(points, MAX_POINTS).T for name, points in curves.items() if len(points)}
    legend_height = LINE * len(drawn) if len(curves) > 1 else 0
    image = Image.new("RGB", (WIDTH, HEIGHT + legend_height), "white")
    draw = ImageDraw.Draw(image, "RGBA")
    font = ImageFont.load_default(24)
    draw.text((LEFT, 36), title, INK, font, "ls")
    if drawn:
        _plot(draw, font, drawn)
        draw.text(((LEFT + WIDTH - RIGHT) / 2, HEIGHT - 16), axis, INK, font, "ms")
    else:
        draw.text((WIDTH / 2, HEIGHT / 2), "Nothing is recorded yet", INK, font, "ms")
    if legend_height:
        for row, (name, colour) in enumerate(zip(drawn, itertools.cycle(COLOURS))):
            draw.text((LEFT, HEIGHT + LINE * row), name, colour, font)
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def _plot(
    draw: ImageDraw.ImageDraw, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, curves: Mapping[str, Array]
) -> None:
    """Draw the grid, its labels, and curves of [3, points]."""
    x, y, spread = np.concatenate(list(curves.values()), axis=1)
    x_ticks = _ticks(0, x.max() or 1)
    y_ticks = _ticks((y - spread).min(), (y + spread).max())

    def to_pixels(xs: Sequence[float] | Array, ys: Sequence[float] | Array) -> list[tuple[float, float]]:
        columns = np.interp(xs, x_ticks[[0, -1]], (LEFT, WIDTH - RIGHT))
        rows = np.interp(ys, y_ticks[[0, -1]], (HEIGHT - BOTTOM, TOP))
        return list(zip(columns.tolist(), rows.tolist(), strict=True))

    for value in y_ticks:
        line = to_pixels(x_ticks[[0, -1]], [value] * 2)
        draw.line(line, GRID, 3)
        draw.text((LEFT - 12, line[0][1]), short(value), INK, font, "rm")
    for value, (column, row) in zip(x_ticks, to_pixels(x_ticks, [y_ticks[0]] * len(x_ticks)), strict=True):
        draw.text((column, row + LINE), short(value), INK, font, "ms")
    for (x, y, spread), colour in zip(curves.values(), itertools.cycle(COLOURS)):
        if spread.any():
            draw.polygon(to_pixels(x, y + spread) + to_pixels(x, y - spread)[::-1], (*ImageColor.getrgb(colour), 38))
        if len(x) > 1:
            draw.line(to_pixels(x, y), colour, 3, "curve")
        else:
            draw.circle(to_pixels(x, y)[0], 6, colour)
