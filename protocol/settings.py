"""The runtime's settings. docs/settings.md is generated from these declarations."""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from protocol.errors import InputError, unknown
from protocol.messages import MAX_ACTORS, MAX_TASKS
from protocol.tables import MAX_CAPACITY, MAX_HISTORY
from protocol.task_names import task_key

FORMAT = 1
# What schedules span in a run that has no limit of minutes, steps or updates.
NOMINAL_STEPS = 1_000_000

Device = Annotated[str, Meta(pattern=r"^(auto|cpu|cuda|cuda:\d+)$")]


class Section(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A table of a config file."""


class Schedule(Section, frozen=True):
    """A value that moves in a straight line, then stays. A plain number means a constant."""

    start: Annotated[float, Meta(ge=0, le=1e9)]
    end: Annotated[float, Meta(ge=0, le=1e9)]
    over: Annotated[float, Meta(gt=0, le=1)] = 1.0  # the share of the run's budget that the move takes

    def at(self, progress: float) -> float:
        return self.start + (self.end - self.start) * min(1.0, progress / self.over)


class EnvSettings(Section, frozen=True):
    id: Annotated[
        str | Annotated[tuple[str, ...], Meta(min_length=1, max_length=MAX_TASKS)],
        Meta(description="A Gymnasium id, `openspiel:GAME`, or `module:Name` for your own. Or a list of tasks."),
    ] = "CartPole-v1"
    kwargs: Annotated[dict[str, Any], Meta(description="Keyword arguments for the environment.")] = {}
    task_kwargs: Annotated[
        dict[str, dict[str, Any]], Meta(description="More of them for single tasks, under their ids.")
    ] = {}
    history: Annotated[int, Meta(ge=1, le=MAX_HISTORY, description="Observations stacked as one input.")] = 1
    channels: Annotated[
        Literal["auto", "first", "last"],
        Meta(description="Where an image has its channels. `auto` takes the shorter end axis."),
    ] = "auto"
    max_moves: Annotated[int, Meta(ge=1, le=100_000, description="A board game is cut off after this many.")] = 500

    @property
    def name(self) -> str:
        """The id of settings that have only one."""
        assert isinstance(self.id, str)
        return self.id

    def each(self) -> list["EnvSettings"]:
        """Every task's own settings."""
        ids = [self.id] if isinstance(self.id, str) else self.id
        return [replace(self, id=one, kwargs=self.kwargs | self.task_kwargs.get(one, {})) for one in ids]

    def check(self) -> None:
        names: dict[str, str] = {}
        for one in self.each():
            if task_key(one.name) in names:
                raise InputError(f"env.id lists {names[task_key(one.name)]!r} and {one.name!r}, which are too alike")
            names[task_key(one.name)] = one.name
        for name in self.task_kwargs.keys() - names.values():
            raise unknown("task in env.task_kwargs", name, names.values())


class ActorSettings(Section, frozen=True):
    count: Annotated[int, Meta(ge=0, le=MAX_ACTORS, description="Actor processes.")] = 1
    environments: Annotated[int, Meta(ge=1, le=65_536, description="Environments that each steps, for each task.")] = 16
    opening_moves: Annotated[
        int, Meta(ge=0, le=1000, description="A board game starts with up to this many random moves.")
    ] = 0
    serve_act: Annotated[
        bool, Meta(description="Answer ACT for outside actors. A run that starts with no actors does so anyway.")
    ] = False
    reload_every: Annotated[int, Meta(ge=1, description="Steps between looks for newer weights.")] = 25
    device: Annotated[Device, Meta(description="`cpu`, `cuda`, `cuda:N`, or `auto` for CUDA if there is one.")] = "cpu"
    gpu_share: Annotated[float, Meta(ge=0.001, le=1, description="What an actor on CUDA asks Ray for.")] = 0.1
    threads: Annotated[int, Meta(ge=1, le=1024, description="Threads for torch and native environments.")] = 1


class ReplaySettings(Section, frozen=True):
    capacity: Annotated[int, Meta(ge=1, le=MAX_CAPACITY, description="Items kept.")] = 100_000
    min_size: Annotated[int, Meta(ge=1, description="Items to collect before learning starts.")] = 1_000
    samples_per_insert: Annotated[
        float, Meta(ge=0, le=1e9, description="Hold back whichever side runs ahead of this ratio. 0 is off.")
    ] = 8.0
    max_bytes: Annotated[int, Meta(ge=0, description="Also evict above this much memory. 0 is off.")] = 0


class LearnerSettings(Section, frozen=True):
    count: Annotated[int, Meta(ge=1, le=256, description="Learner processes, which share each batch.")] = 1
    batch_size: Annotated[int, Meta(ge=1, le=2**20, description="Items in one update, from each task.")] = 128
    learning_rate: Annotated[Schedule, Meta(description="The optimizer's step size.")] = Schedule(start=3e-4, end=3e-4)
    max_grad_norm: Annotated[float, Meta(ge=0, description="Clip gradients to this norm. 0 is off.")] = 10.0
    device: Annotated[Device, Meta(description="`auto` takes CUDA if there is one.")] = "auto"
    precision: Annotated[
        Literal["auto", "float32", "bfloat16"],
        Meta(
            description="`auto` mixes in bfloat16 where the device has hardware for it, in AlphaZero's self-play too."
        ),
    ] = "auto"
    threads: Annotated[int, Meta(ge=1, le=1024, description="Threads for torch.")] = 1
    prefetch: Annotated[int, Meta(ge=1, le=16, description="Batches asked for at once, while as many are in hand.")] = 6
    publish_every: Annotated[
        int, Meta(ge=0, description="Updates between new weights for the actors. 0: after each pass of a sweep.")
    ] = 50
    checkpoint_seconds: Annotated[float, Meta(gt=0, description="Time between writes of `latest`.")] = 20.0
    keep_every: Annotated[int, Meta(ge=1, description="Keep every k-th checkpoint as `step-N`.")] = 5
    keep: Annotated[int, Meta(ge=0, description="How many of those stay, beside `step-0`.")] = 10
    log_seconds: Annotated[float, Meta(gt=0, description="Time between log lines.")] = 5.0
    init_from: Annotated[str, Meta(description="A run or checkpoint whose matching layers start this run.")] = ""


class EvaluationSettings(Section, frozen=True):
    episodes: Annotated[int, Meta(ge=0, le=10**6, description="In a routine evaluation. 0 runs no evaluator.")] = 10
    full_episodes: Annotated[
        int, Meta(ge=1, le=10**6, description="In the full evaluation that must confirm `stop.score`.")
    ] = 100
    epsilon: Annotated[float, Meta(ge=0, le=1, description="Chance of a random action. 0 is greedy.")] = 0.0
    max_steps: Annotated[int, Meta(ge=1, description="An episode is cut off after this many steps.")] = 27_000
    opening_moves: Annotated[
        int, Meta(ge=0, le=1000, description="Random moves that start each pair of games between two players.")
    ] = 2
    video_every: Annotated[int, Meta(ge=0, description="Record an episode after every k-th evaluation. 0: never.")] = 0
    share: Annotated[float, Meta(gt=0, le=1, description="Of one core, at most.")] = 0.1


class StopSettings(Section, frozen=True):
    minutes: Annotated[float, Meta(ge=0, le=1e9, description="Wall time, start-up included. 0 is no limit.")] = 0.0
    steps: Annotated[int, Meta(ge=0, description="Environment steps. 0 is no limit.")] = 0
    updates: Annotated[int, Meta(ge=0, description="Learner updates. 0 is no limit.")] = 0
    score: Annotated[
        float, Meta(ge=-1e300, description="End once a full evaluation averages this, or for two players has this Elo.")
    ] = math.inf

    def spent(self, seconds: float, steps: int, updates: int) -> float:
        """The share of the budget that is used, by whichever limit is nearest. 0 without a limit."""
        pairs = ((seconds / 60, self.minutes), (steps, self.steps), (updates, self.updates))
        return max((used / limit for used, limit in pairs if limit), default=0.0)

    def progress(self, seconds: float, steps: int, updates: int) -> float:
        """Where schedules stand, from 0 to 1."""
        limited = self.minutes or self.steps or self.updates
        return min(1.0, self.spent(seconds, steps, updates) if limited else steps / NOMINAL_STEPS)


class Settings(Section, frozen=True):
    format: Annotated[int, Meta(description="The version of this file's format.")] = FORMAT
    seed: Annotated[int, Meta(ge=0, le=2**62, description="Every other seed derives from it.")] = 0
    patience: Annotated[
        float, Meta(ge=0, le=1e9, description="Seconds without a step after which a role is restarted. 0: never.")
    ] = 120.0
    env: EnvSettings = EnvSettings()
    algorithm: dict[str, Any] = {}  # `name`, and the settings that this algorithm declares
    actors: ActorSettings = ActorSettings()
    replay: ReplaySettings = ReplaySettings()
    learner: LearnerSettings = LearnerSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    stop: StopSettings = StopSettings()

    def check(self) -> None:
        """Refuse settings that contradict each other."""
        self.env.check()
        if self.learner.batch_size % self.learner.count:
            raise InputError(
                f"learner.batch_size ({self.learner.batch_size:,}) cannot be shared equally "
                f"by {self.learner.count} learners"
            )
        if self.replay.min_size > self.replay.capacity:
            raise InputError(
                f"replay.min_size ({self.replay.min_size:,}) is above replay.capacity "
                f"({self.replay.capacity:,}), so learning could never start"
            )
        if 0 < self.stop.steps <= self.replay.min_size:
            raise InputError(
                f"stop.steps ({self.stop.steps:,}) is not above replay.min_size "
                f"({self.replay.min_size:,}), so learning could never start"
            )
        if self.stop.score < math.inf and not self.evaluation.episodes:
            raise InputError("stop.score needs an evaluator: raise evaluation.episodes, or set stop.score = inf")
