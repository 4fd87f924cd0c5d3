"""Records one episode or game, and writes it as a video."""

import io
import os
import shutil
import subprocess
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from msgspec.structs import replace
from PIL import Image

from actors.environments.factory import gymnasium_environments
from actors.environments.multi_agent.turns import MultiAgentEnv
from actors.environments.registry import renders
from actors.evaluation import pictures
from actors.evaluation.episodes import Evaluation
from actors.evaluation.match import Match, policy_player
from actors.evaluation.seat_video import rendered_game
from actors.evaluation.watched import Subsampler, WatchedEpisode, shown_part
from protocol.algorithm import Algorithm, Policy
from protocol.errors import InputError, RunError
from protocol.formats.files import write_atomically
from protocol.game import Game, State
from protocol.multi_agent import Lineup, MultiAgent
from protocol.settings import Section, Settings

MAX_FRAMES = 500
FRAMES_PER_SECOND, MOVES_PER_SECOND = 25, 1.5
PILLOW_FORMATS = {".gif": "GIF", ".webp": "WEBP"}
FFMPEG_FORMATS = (".mp4", ".webm")


@dataclass(frozen=True)
class Recording:
    frames: list[Image.Image]
    rate: float  # frames a second
    caption: str


def as_seen(watched: WatchedEpisode) -> Recording:
    """An episode of an evaluation, drawn from the agent's observations."""
    task = watched.task
    frames = [pictures.from_frame(one, task.scales[shown_part(task)]) for one in watched.observations.frames]
    caption = f"{task.name} as the agent saw it, return {watched.score:g} in {watched.length:,} steps"
    return Recording(frames, _rate(len(frames)), caption)


def _rate(frames: int) -> float:
    return float(np.clip(frames / 5, MOVES_PER_SECOND, FRAMES_PER_SECOND))


def record(
    algorithm: Algorithm[Section], policy: Policy, seed: np.random.SeedSequence, max_steps: int = 0
) -> Generator[bool, None, Recording]:
    """Play and record one episode, yielding False after each step. In a board game the policy plays both sides.

    `max_steps` cuts a single agent's episode off sooner than an evaluation would.
    """
    run, task = algorithm.run, algorithm.task
    if task.game:
        return (yield from _record_game(task.game, policy, run, np.random.default_rng(seed)))
    # Most environments draw with pygame, which would greet the user, and look for a sound card and a display.
    os.environ.update(PYGAME_HIDE_SUPPORT_PROMPT="1", SDL_AUDIODRIVER="dummy", SDL_VIDEODRIVER="dummy")
    if isinstance(algorithm, MultiAgent):
        return (yield from _record_self_play(algorithm, cast(Lineup, policy), seed))
    can_render = renders(run.env)
    settings = replace(run.env, kwargs=run.env.kwargs | {"render_mode": "rgb_array"}) if can_render else run.env
    subsampler = Subsampler[Image.Image](MAX_FRAMES)
    with closing(gymnasium_environments(settings, task, 1)) as environment:
        limit = run.evaluation.step_limit(environment.time_limit)
        shortened = replace(run.evaluation, max_steps=min(limit, max_steps or limit))
        evaluation = Evaluation(environment, policy, shortened, 1, seed)
        while not evaluation.done:
            evaluation.step()
            if subsampler.wants_next() or evaluation.done:
                if can_render:
                    frame = pictures.from_pixels(environment.render())
                else:
                    shown = shown_part(task)
                    frame = pictures.from_frame(environment.situation.frames[shown][0, -1], task.scales[shown])
                subsampler.frames.append(frame)
            yield False
    (score,) = evaluation.scores
    (length,) = evaluation.lengths
    return Recording(subsampler.frames, _rate(length), f"{task.name}, return {score:g} in {length:,} steps")


def _record_self_play(
    algorithm: MultiAgent, lineup: Lineup, seed: np.random.SeedSequence
) -> Generator[bool, None, Recording]:
    subsampler = Subsampler[Any](MAX_FRAMES)

    def show(env: MultiAgentEnv) -> None:
        if subsampler.wants_next():
            picture = env.render()
            if picture is None:
                raise InputError(f"environment {algorithm.task.name!r} renders nothing in the mode rgb_array")
            subsampler.frames.append(picture if isinstance(picture, str) else pictures.from_pixels(picture))

    returns = yield from rendered_game(algorithm, lineup, seed, show)
    frames = pictures.from_texts(subsampler.frames) if isinstance(subsampler.frames[0], str) else subsampler.frames
    caption = f"{algorithm.task.name}, returns {', '.join(f'{one:g}' for one in returns)}"
    return Recording(frames, _rate(len(frames)), caption)


def _record_game(
    game: Game, policy: Policy, run: Settings, random: np.random.Generator
) -> Generator[bool, None, Recording]:
    subsampler = Subsampler[str](MAX_FRAMES)
    player = policy_player(game, policy)

    def recording_player(states: Sequence[State]) -> Sequence[int]:
        if subsampler.wants_next():
            subsampler.frames.append(str(states[0]))
        return player(states)

    opening = run.evaluation.opening_moves if game.players == 2 else 0
    match = Match(game, (recording_player, recording_player), 1, opening, run.env.max_moves, random)
    while not match.done:
        match.step()
        yield False
    frames = pictures.from_texts([*subsampler.frames, str(match.states[0])])
    return Recording(frames, MOVES_PER_SECOND, f"{game.name}, return {match.returns[0]:g} for the first player")


def check_video(path: Path) -> None:
    """Refuse a path that `write_video` could not write, before any episode is played."""
    suffix = path.suffix.lower()
    if suffix not in (*PILLOW_FORMATS, *FFMPEG_FORMATS):
        raise InputError(f"{path}: a video's name must end in {', '.join((*PILLOW_FORMATS, *FFMPEG_FORMATS))}")
    if suffix in FFMPEG_FORMATS and not shutil.which("ffmpeg"):
        raise InputError(f"{path}: {suffix} needs ffmpeg, which is not installed. A .gif needs nothing")
    if not path.parent.is_dir():
        raise InputError(f"{path}: there is no folder {path.parent}")


def save_video(recording: Recording, file: io.BytesIO, suffix: str = ".gif") -> None:
    """Encode a recording in memory, in one of `PILLOW_FORMATS`. A GIF holds the caption as its comment."""
    frames = recording.frames
    if suffix == ".gif":  # Pillow's own choice of a palette takes ten times as long
        frames = [frame.quantize(method=Image.Quantize.FASTOCTREE) for frame in frames]
    first, *others = frames
    durations = [round(1000 / recording.rate)] * len(others) + [1500]  # milliseconds. The last frame lingers
    options = {"duration": durations, "loop": 0, "comment": recording.caption, "optimize": False}
    first.save(file, PILLOW_FORMATS[suffix], save_all=True, append_images=others, **options)


def write_video(recording: Recording, path: Path) -> None:
    """Write a recording in the format that the path's suffix names, with Pillow or ffmpeg."""
    if path.suffix.lower() in PILLOW_FORMATS:
        file = io.BytesIO()
        save_video(recording, file, path.suffix.lower())
        write_atomically(path, file.getvalue(), durable=False)
        return
    size = "{}x{}".format(*recording.frames[0].size)
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", size, "-r", str(recording.rate), "-i", "-"]
    target = ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-pix_fmt", "yuv420p", "-y", f"file:{path}"]
    pixels = b"".join(frame.tobytes() for frame in recording.frames)
    result = subprocess.run(["ffmpeg", "-loglevel", "error", *source, *target], input=pixels, capture_output=True)
    if result.returncode:
        raise RunError(f"ffmpeg could not write {path}: {result.stderr.decode(errors='replace')}")
