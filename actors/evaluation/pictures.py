"""Video frames, drawn from an environment's rendering, from an observation, or from a board as text."""

import math

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from protocol.interfaces.task import Task
from protocol.transport.packing import Array

SIDE = 400  # approximate length of a picture's longer side, in pixels
CELL = (14, 22)  # width and height of one character, in pixels
MAX_LINES, MAX_COLUMNS, MAX_BARS = 40, 100, 64


def from_pixels(pixels: Array) -> Image.Image:
    """Resize [height, width, 3] pixels to about `SIDE`. Values run from 0 to 255, or from 0 to 1 for floats."""
    pixels = np.asarray(pixels)
    scaled = 255 * pixels if pixels.dtype.kind == "f" and pixels.max() <= 1 else pixels
    image = Image.fromarray(scaled.clip(0, 255).astype(np.uint8)).convert("RGB")
    zoom = SIDE / max(image.size)
    if zoom >= 1:
        zoom = math.floor(zoom)  # a whole factor keeps all pixels the same size
    resampling = Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.BOX
    return image.resize((math.ceil(zoom * image.width), math.ceil(zoom * image.height)), resampling)


def shown_part(task: Task) -> str:
    """The part of an observation that a video shows: an image if there is one."""
    parts = task.for_policy.parts
    images = (name for name, part in parts.items() if part.kind == "image")
    return next(images, next(iter(parts)) if task.blank else "observation")


def from_frame(frame: Array, scale: float) -> Image.Image:
    """Draw an observation: an image, [height, width, planes], in colour, and anything else as a bar chart."""
    if frame.ndim == 3:
        planes = (scale * frame).clip(0, 1)
        return from_pixels((planes @ _plane_colours(frame.shape[2])).clip(0, 1))
    return _bar_chart(frame.ravel())


def _plane_colours(count: int) -> Array:
    """[count, 3]: white for a single plane, RGB for three, and otherwise evenly spaced hues."""
    if count == 1:
        return np.ones((1, 3))
    if count == 3:
        return np.eye(3)
    hues = [ImageColor.getrgb(f"hsv({360 * plane // count}, 70%, 100%)") for plane in range(count)]
    return np.asarray(np.array(hues) / 255)


def _bar_chart(vector: Array) -> Image.Image:
    values = np.tanh(np.nan_to_num(vector[:MAX_BARS]))
    image = Image.new("RGB", (SIDE, SIDE // 2), "white")
    for place, value in enumerate(values.tolist()):
        top, bottom = sorted((SIDE / 4, SIDE / 4 * (1 - value)))
        left, right = (SIDE * (place + side) / len(values) for side in (0.1, 0.9))
        ImageDraw.Draw(image).rectangle((left, top, right, bottom), "steelblue")
    return image


def from_texts(texts: list[str]) -> list[Image.Image]:
    """Draw each text with its characters on a grid, as in a terminal. All the pictures have the same size."""
    pages = [[line[:MAX_COLUMNS] for line in text.splitlines()[:MAX_LINES]] or [""] for text in texts]
    columns = max(len(line) for page in pages for line in page)
    rows = max(map(len, pages))
    font = ImageFont.load_default(CELL[1] - 3)
    images = []
    for page in pages:
        images.append(Image.new("RGB", (CELL[0] * (columns + 2), CELL[1] * (rows + 1)), "white"))
        draw = ImageDraw.Draw(images[-1])
        for row, line in enumerate(page):
            for column, character in enumerate(line):
                draw.text((CELL[0] * (column + 1.5), CELL[1] * (row + 1.25)), character, "black", font, "ms")
    return images
