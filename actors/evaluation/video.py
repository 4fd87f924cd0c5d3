"""Keeps the frames of one game, and writes them as a video."""

import io
import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, cast

import numpy as np
from msgspec.structs import replace
from PIL import Image

from actors.evaluation import pictures
from actors.evaluation.play import T
from protocol.errors import InputError, RunError
from protocol.formats.files import write_atomically
from protocol.settings import EnvSettings
from protocol.transport.packing import Array

MAX_FRAMES = 500
FRAMES_PER_SECOND, MOVES_PER_SECOND = 25, 1.5
PILLOW_FORMATS = {".gif": "GIF", ".webp": "WEBP"}
FFMPEG_FORMATS = (".mp4", ".webm")


@dataclass(frozen=True)
class Recording:
    frames: list[Image.Image]
    rate: float  # frames a second
    caption: str

    @staticmethod
    def of(frames: Sequence[Image.Image | str], caption: str, rate: float | None = None) -> "Recording":
        """The frames are all pictures or all text. By default they take five seconds, if the rates allow that."""
        drawn = pictures.from_texts(cast(list[str], frames)) if isinstance(frames[0], str) else frames
        rate = rate or float(np.clip(len(frames) / 5, MOVES_PER_SECOND, FRAMES_PER_SECOND))
        return Recording(cast(list[Image.Image], drawn), rate, caption)


class Film(Generic[T]):
    """Keeps about `most` evenly spaced frames of the first game of a `play`, whose length is not known in advance."""

    def __init__(self, take: Callable[[], T], most: int = MAX_FRAMES) -> None:
        self.frames: list[T] = []
        self._take = take
        self._most = most
        self._stride = 1
        self._over = False

    def on_step(self, steps: int, playing: Array) -> None:
        """When full, it drops every other frame and doubles its stride."""
        if not playing[0]:
            self.end()
        if self._over:
            return
        if len(self.frames) >= self._most:
            self.frames = self.frames[::2]
            self._stride *= 2
        if steps % self._stride == 0:
            self.frames.append(self._take())

    def end(self) -> None:
        """Take the last frame, unless that has been done."""
        if not self._over:
            self._over = True
            self.frames.append(self._take())


def hide_pygame() -> None:
    """Most environments draw with pygame, which would greet the user, and look for a sound card and a display."""
    os.environ.update(PYGAME_HIDE_SUPPORT_PROMPT="1", SDL_AUDIODRIVER="dummy", SDL_VIDEODRIVER="dummy")


def rendering(settings: EnvSettings) -> EnvSettings:
    return replace(settings, kwargs=settings.kwargs | {"render_mode": "rgb_array"})


def check_video(path: Path) -> None:
    """Refuse a path that `write_video` could not write, before any episode is played."""
    suffix = path.suffix.lower()
    if suffix not in (*PILLOW_FORMATS, *FFMPEG_FORMATS):
        raise InputError(f"{path}: a video's name must end in {', '.join((*PILLOW_FORMATS, *FFMPEG_FORMATS))}")
    if suffix in FFMPEG_FORMATS and not shutil.which("ffmpeg"):
        raise InputError(f"{path}: {suffix} needs ffmpeg, which is not installed. A .gif needs nothing")
    if not path.parent.is_dir():
        raise InputError(f"{path}: there is no folder {path.parent}")


def write_video(recording: Recording, path: Path) -> None:
    """Write a recording in the format that the path's suffix names. A GIF holds the caption as its comment."""
    suffix = path.suffix.lower()
    if suffix not in PILLOW_FORMATS:
        _write_with_ffmpeg(recording, path)
        return
    frames = recording.frames
    if suffix == ".gif":  # Pillow's own choice of a palette takes ten times as long
        frames = [frame.quantize(method=Image.Quantize.FASTOCTREE) for frame in frames]
    first, *others = frames
    durations = [round(1000 / recording.rate)] * len(others) + [1500]  # milliseconds. The last frame lingers
    options = {"duration": durations, "loop": 0, "comment": recording.caption, "optimize": False}
    file = io.BytesIO()
    first.save(file, PILLOW_FORMATS[suffix], save_all=True, append_images=others, **options)
    write_atomically(path, file.getvalue(), durable=False)


def _write_with_ffmpeg(recording: Recording, path: Path) -> None:
    size = "{}x{}".format(*recording.frames[0].size)
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", size, "-r", str(recording.rate), "-i", "-"]
    target = ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-pix_fmt", "yuv420p", "-y", f"file:{path}"]
    pixels = b"".join(frame.tobytes() for frame in recording.frames)
    result = subprocess.run(["ffmpeg", "-loglevel", "error", *source, *target], input=pixels, capture_output=True)
    if result.returncode:
        raise RunError(f"ffmpeg could not write {path}: {result.stderr.decode(errors='replace')}")
