"""The videos that a run records of itself: `episode.gif`, which its report shows, and those in `videos/`.

None can fail the run. An environment's renderer is only ever called in a process of its own.
"""

import math
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from gymnasium.envs.registration import EnvSpec
from torch import nn

from actors.environments.given import GIVEN
from actors.environments.registry import find_source, renders
from actors.evaluation.forked import forked
from actors.evaluation.scorers import exploring
from actors.evaluation.video import Recording, as_seen, record, write_video
from actors.evaluation.watched import WatchedEpisode
from protocol.algorithm import Algorithm
from protocol.experiment import Experiment
from protocol.role import RoleContext
from protocol.settings import Section
from protocol.task_names import task_key

REFRESH_SECONDS = 60.0  # between versions of episode.gif, while the run trains
# Playing one more episode for episode.gif takes a few seconds, which a shorter run than this would feel.
RENDER_AFTER_SECONDS = 30.0
RENDER_SECONDS = 10.0  # the most that it may take
RENDER_STEPS = 300
STEP_SECONDS = 600.0  # the most that one step of any video may take
# The packages whose environments are only simulations. Any other could be a real rig, or cost money.
SIMULATORS = ("gymnasium.envs.", "ale_py.", "minatar.", "minigrid.")


class RunVideos:
    """`networks` are the evaluator's, and hold the weights that it has just scored."""

    def __init__(self, experiment: Experiment, networks: nn.ModuleDict, role_context: RoleContext) -> None:
        self._experiment = experiment
        self._networks = networks
        self._role_context = role_context
        self._folder = role_context.folder
        self._patience = min(
            experiment.run.patience / 2 or math.inf, STEP_SECONDS
        )  # or the evaluator would seem to hang
        self._refreshed = role_context.seconds
        self._undrawn: tuple[WatchedEpisode, int] | None = None  # with its count of updates
        self._failed: set[str] = set()  # tasks

    def record_each_task(self, updates: int, seed: np.random.SeedSequence) -> Iterator[bool]:
        """Play an episode of each task for `videos/`. The caller must have closed its own environments."""
        for task, algorithm in self._experiment.algorithms.items():
            name = f"step-{updates}-{task_key(task)}" if self._experiment.multitask else f"step-{updates}"
            path = self._folder.videos / f"{name}.gif"
            yield from self._record(algorithm, updates, seed.spawn(1)[0], path)

    def note(self, watched: WatchedEpisode | None, updates: int) -> None:
        """Keep an episode of the newest evaluation, and draw it if episode.gif is due."""
        if watched and watched.observations.frames:
            self._undrawn = (watched, updates)
        if self._role_context.seconds - self._refreshed > REFRESH_SECONDS:
            self.draw()

    def draw(self) -> None:
        """Write the episode that was noted last as episode.gif, unless that has been done."""
        if not self._undrawn:
            return
        (watched, updates), self._undrawn = self._undrawn, None
        self._refreshed = self._role_context.seconds
        try:
            write_video(_dated(as_seen(watched), updates), self._folder.episode)
        except Exception as error:  # an observation may be of any shape, and the disk may be full
            with suppress(OSError):
                self._folder.log(f"Warning: episode.gif could not be drawn: {error}")

    def render_last(self, updates: int) -> None:
        """Play one more episode for episode.gif, where that harms nothing. The caller's environments must be closed.

        It does not yield, as the course of a serial run must not depend on the time.
        """
        algorithm = next(iter(self._experiment.algorithms.values()))
        if algorithm.task.game or (self._role_context.seconds > RENDER_AFTER_SECONDS and _is_simulator(algorithm)):
            limit = min(RENDER_SECONDS, self._patience)
            for _ in self._record(algorithm, updates, np.random.SeedSequence(0), self._folder.episode, limit):
                pass

    def _record(
        self,
        algorithm: Algorithm[Section],
        updates: int,
        seed: np.random.SeedSequence,
        path: Path,
        limit: float = math.inf,
    ) -> Iterator[bool]:
        task = algorithm.task.name
        asked_for = limit == math.inf

        def work() -> Generator[bool, None, None]:
            samples = self._folder.samples_better(updates, task)
            policy = algorithm.policy(self._networks, exploring(updates) if samples else None)
            recording = yield from record(algorithm, policy, seed, 0 if asked_for else RENDER_STEPS)
            path.parent.mkdir(exist_ok=True)
            write_video(_dated(recording, updates), path)

        if task not in self._failed and (problem := (yield from forked(work, self._patience, limit))):
            self._failed.add(task)
            note = f"no video of {task} could be rendered, which does not affect the run: {problem}"
            self._folder.log(f"Warning: {note}" if asked_for else f"For the report, {note}")


def _dated(recording: Recording, updates: int) -> Recording:
    return replace(recording, caption=f"{recording.caption}, after {updates:,} updates")


def _is_simulator(algorithm: Algorithm[Section]) -> bool:
    """Whether the environment is a library's simulation that can render, with no code of the user's around it."""
    env = algorithm.run.env
    if env.name in GIVEN or any(":" in (one if isinstance(one, str) else one.name) for one in env.wrappers):
        return False
    if env.name.startswith("openspiel:"):
        return True
    source = find_source(env.name)
    if isinstance(source, EnvSpec):
        return str(source.entry_point).startswith(SIMULATORS) and renders(env)
    return algorithm.task.name.startswith("pettingzoo:") and source.__module__.startswith(("pettingzoo.", "mpe2."))
