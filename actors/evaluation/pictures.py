"""Pictures of an environment: its own, or else of what the agent sees."""

import math

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from protocol.transport.packing import Array

SIDE = 400  # a picture's longer one, about
CELL = (14, 22)  # of one character
MAX_LINES, MAX_COLUMNS, MAX_BARS = 40, 100, 64


def from_pixels(pixels: Array) -> Image.Image:
    """[height, width, 3], from 0 to 255, or from 0 to 1 if they are floats."""
    pixels = np.asarray(pixels)
    scaled = 255 * pixels if pixels.dtype.kind == "f" and pixels.max() <= 1 else pixels
    image = Image.fromarray(scaled.clip(0, 255).astype(np.uint8)).convert("RGB")
    zoom = SIDE // max(image.size) or SIDE / max(image.size)
    resampling = Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.BOX
    return image.resize((math.ceil(zoom * image.width), math.ceil(zoom * image.height)), resampling)


def from_frame(frame: Array, scale: float) -> Image.Image:
    """An image as it is, planes each in a colour of its own, and a vector as bars."""
    if frame.ndim == 3:
        planes, count = (scale * frame).clip(0, 1), frame.shape[2]
        hues = [ImageColor.getrgb(f"hsv({360 * plane // count}, 70%, 100%)") for plane in range(count)]
        return from_pixels((planes @ {1: np.ones((1, 3)), 3: np.eye(3)}.get(count, np.array(hues) / 255)).clip(0, 1))
    values, image = np.tanh(np.nan_to_num(frame[:MAX_BARS])), Image.new("RGB", (SIDE, SIDE // 2), "white")
    for place, value in enumerate(values.tolist()):
        top, bottom = sorted((SIDE / 4, SIDE / 4 * (1 - value)))
        left, right = (SIDE * (place + side) / len(values) for side in (0.1, 0.9))
        ImageDraw.Draw(image).rectangle((left, top, right, bottom), "steelblue")
    return image


def from_texts(texts: list[str]) -> list[Image.Image]:
    """All of one size, with the characters on a grid, as in a terminal."""
    pages = [[line[:MAX_COLUMNS] for line in text.splitlines()[:MAX_LINES]] or [""] for text in texts]
    columns, rows = max(len(line) for page in pages for line in page), max(map(len, pages))
    font, images = ImageFont.load_default(CELL[1] - 3), []
    for page in pages:
        images.append(Image.new("RGB", (CELL[0] * (columns + 2), CELL[1] * (rows + 1)), "white"))
        draw = ImageDraw.Draw(images[-1])
        for row, line in enumerate(page):
            for column, character in enumerate(line):
                draw.text((CELL[0] * (column + 1.5), CELL[1] * (row + 1.25)), character, "black", font, "ms")
    return images
