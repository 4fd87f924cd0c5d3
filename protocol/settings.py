"""The runtime's settings. docs/settings.md is generated from these declarations."""

import math
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from protocol.errors import InputError, unknown
from protocol.interfaces.task_names import task_key
from protocol.messages import MAX_ACTORS, MAX_TASKS, WeightsInfo
from protocol.tables import MAX_CAPACITY, MAX_HISTORY

FORMAT = 2
# The environment steps that schedules span in a run with no budget. Such a run holds its learning rate.
NOMINAL_STEPS = 1_000_000
# Start-up counts towards `stop.minutes`, and could use up all of a short run, which would then fail.
GRACE_SECONDS = 30.0
SHORT_EPISODE_STEPS = 200
ENDLESS_STEPS = 100_000  # after which an episode that has no time limit is taken never to end
MAX_SET_ROWS = 16_384

Device = Annotated[str, Meta(pattern=r"^(auto|cpu|cuda|cuda:\d+)$")]


class Section(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A group of settings: one TOML table of a config file. Unknown keys are refused."""


class Schedule(Section, frozen=True):
    """A value that moves linearly from `start` to `end`, then stays there. In a config, a number is a constant one."""

    start: Annotated[float, Meta(ge=0, le=1e9)]
    end: Annotated[float, Meta(ge=0, le=1e9)]
    over: Annotated[float, Meta(gt=0, le=1)] = 1.0  # the fraction of the run's budget that the move takes

    def at(self, progress: float) -> float:
        """The value once the fraction `progress` of the run's budget is spent."""
        return self.start + (self.end - self.start) * min(1.0, progress / self.over)


class Wrapper(Section, frozen=True):
    """An entry of `env.wrappers`. It is called with the environment, and then with `kwargs`."""

    name: str  # a class of `gymnasium.wrappers`, or `module:Name`
    kwargs: dict[str, Any] = {}


class Tracker(Section, frozen=True):
    """An entry of `trackers`. It is built from the run's folder and settings, and then `kwargs`."""

    name: str  # `wandb`, or `module:Class`
    kwargs: dict[str, Any] = {}


class EnvSettings(Section, frozen=True):
    id: Annotated[
        str | Annotated[tuple[str, ...], Meta(min_length=1, max_length=MAX_TASKS)],
        Meta(
            description="The environment: a Gymnasium id, `openspiel:GAME`, `pettingzoo:MODULE`, or `module:Name` for "
            "your own id, class or function. A list of Gymnasium environments trains on them all, as several tasks."
        ),
    ] = "CartPole-v1"
    kwargs: Annotated[dict[str, Any], Meta(description="Keyword arguments for the environment's constructor.")] = {}
    task_kwargs: Annotated[
        dict[str, dict[str, Any]],
        Meta(
            description="Keyword arguments for single tasks, keyed by environment id. They add to `env.kwargs` and "
            "override it."
        ),
    ] = {}
    wrappers: Annotated[
        tuple[str | Wrapper, ...],
        Meta(
            description="Wrappers for each copy of a Gymnasium environment, innermost first. Each is a name in "
            "`gymnasium.wrappers` or `module:Name`, or a table of such a `name` and its `kwargs`."
        ),
    ] = ()
    policies: Annotated[
        dict[str, str | int | Annotated[tuple[str | int, ...], Meta(min_length=1)]],
        Meta(
            description="With several agents: each policy's name, and the agents that it plays, where `*` matches any "
            "text. If it is empty, agents with equal spaces share a policy."
        ),
    ] = {}
    instances: Annotated[
        int,
        Meta(
            ge=0,
            description="Largest number of instances of the environment that may be open at once, over the whole run "
            "and all its tasks. Where they are too few for both, training and evaluation take turns. 0 is no limit.",
        ),
    ] = 0
    history: Annotated[
        int,
        Meta(
            ge=1,
            le=MAX_HISTORY,
            description="Number of consecutive observations stacked into one network input (frame stacking).",
        ),
    ] = 1
    channels: Annotated[
        Literal["auto", "first", "last"],
        Meta(
            description="Which axis of an image observation holds its channels. `auto` takes the shorter of the first "
            "and the last axis."
        ),
    ] = "auto"
    sets: Annotated[
        dict[str, Literal["picked", "pooled", "ordered", "words", "flat"]],
        Meta(
            description="How to read these keys of the observation: as rows of which the action picks one, as rows in "
            "no order, as rows whose places matter, as a text, or as plain values. The launch decides for the others."
        ),
    ] = {}
    max_rows: Annotated[
        int,
        Meta(
            ge=0,
            le=MAX_SET_ROWS,
            description="Most items of a `Sequence`, nodes of a `Graph` or words of a text. 0 allows a few times as "
            "many as the launch sees.",
        ),
    ] = 0
    privileged: Annotated[
        tuple[str, ...] | Literal["auto"],
        Meta(
            description="Keys of the observation that only a critic may see. `auto` takes `critic` where it stands "
            "beside `policy`."
        ),
    ] = "auto"
    masked: Annotated[
        bool, Meta(description="Expect `info['action_mask']` even if the environment's first 20 steps give none.")
    ] = False
    max_moves: Annotated[
        int,
        Meta(
            ge=0,
            le=100_000,
            description="Number of moves after which a board game or an OpenSpiel game is cut off. 0 plays it to its "
            "own end, or for 10,000 moves if it declares no length.",
        ),
    ] = 0

    @property
    def name(self) -> str:
        """The environment's id. Only for the settings of a single task, such as `each` returns."""
        assert isinstance(self.id, str)
        return self.id

    def each(self) -> list["EnvSettings"]:
        """Split into the settings of each task, with its `task_kwargs` merged into `kwargs`."""
        ids = [self.id] if isinstance(self.id, str) else self.id
        return [replace(self, id=task, kwargs=self.kwargs | self.task_kwargs.get(task, {})) for task in ids]

    def check(self) -> None:
        """Refuse two tasks that would be stored under one key, and `task_kwargs` for a task that is not listed."""
        id_by_key: dict[str, str] = {}
        for task in self.each():
            key = task_key(task.name)
            if key in id_by_key:
                raise InputError(f"env.id lists {id_by_key[key]!r} and {task.name!r}, which are too alike")
            id_by_key[key] = task.name
        for name in self.task_kwargs:
            if name not in id_by_key.values():
                raise unknown("task in env.task_kwargs", name, id_by_key.values())


class ActorSettings(Section, frozen=True):
    count: Annotated[int, Meta(ge=0, le=MAX_ACTORS, description="Number of actor processes.")] = 1
    auto_max: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_ACTORS)] | Literal["cores"],
        Meta(
            description="Above 0, the run chooses its number of actors as `repertory scale RUN auto` does, starting at "
            "`actors.count` and going up to this many. `cores` goes up to one for each core of its hosts, and never "
            "below `actors.count`. A new run that gives neither setting has `cores`.",
        ),
    ] = 0
    environments: Annotated[
        int,
        Meta(
            ge=1,
            le=65_536,
            description="Number of environments that each actor steps as one batch, for each task. Under a `max_lag`, "
            "each has fewer once there are many actors.",
        ),
    ] = 16
    concurrent: Annotated[
        Literal["auto"] | bool,
        Meta(
            description="Give each copy of the environment a process of its own, so that they wait side by side. "
            "`auto` does so for one that mostly waits and changes no global, except in `--serial`."
        ),
    ] = "auto"
    short_episodes: Annotated[
        int,
        Meta(
            ge=0,
            description="Until the run has this many steps or has spent half its budget, truncate episodes after "
            f"{SHORT_EPISODE_STEPS} steps, and do not score those. Not with several agents or a vector environment.",
        ),
    ] = 0
    opening_moves: Annotated[
        int, Meta(ge=0, le=1000, description="Largest number of random moves with which an actor opens a board game.")
    ] = 0
    serve_act: Annotated[
        bool,
        Meta(
            description="Run the inference server that answers `ACT` requests from outside actors. A run that starts "
            "with no actors always has one."
        ),
    ] = False
    device: Annotated[
        Device,
        Meta(
            description="Device for the actors' networks: `cpu`, `cuda`, `cuda:N`, or `auto` for CUDA if there is a "
            "usable GPU."
        ),
    ] = "cpu"
    gpu_share: Annotated[
        float,
        Meta(
            ge=0.001,
            le=1,
            description="Fraction of a GPU that each actor on CUDA reserves from Ray. It decides placement, and "
            "limits no memory.",
        ),
    ] = 0.1
    threads: Annotated[
        int,
        Meta(
            ge=1,
            le=1024,
            description="Number of CPU threads that each actor, and the evaluator, uses for torch and for native "
            "environments.",
        ),
    ] = 1

    @property
    def most(self) -> int:
        """The largest number of actors that these settings name."""
        return self.count if self.auto_max == "cores" else max(self.count, self.auto_max)

    def cuts_episodes(self, weights: WeightsInfo) -> bool:
        """Whether `short_episodes` applies to the play of these weights."""
        return weights.env_steps < self.short_episodes and weights.progress < 0.5


class ReplaySettings(Section, frozen=True):
    capacity: Annotated[
        int,
        Meta(
            ge=1,
            le=MAX_CAPACITY,
            description="Largest number of items (steps, or unrolls) in a replay table. The oldest are evicted first.",
        ),
    ] = 100_000
    min_size: Annotated[
        int, Meta(ge=1, description="Number of items that a replay table must receive before learning starts.")
    ] = 1_000
    samples_per_insert: Annotated[
        float,
        Meta(
            ge=0,
            le=1e9,
            description="Rate limiter: items that the learner samples for each item that the actors insert. Whichever "
            "side runs ahead of this ratio waits. 0 turns it off.",
        ),
    ] = 8.0
    max_bytes: Annotated[
        int,
        Meta(
            ge=0,
            description="Largest size of a replay table in bytes. Above it the oldest items are evicted, even below "
            "`replay.capacity`. 0 is no limit.",
        ),
    ] = 0
    shards: Annotated[
        int,
        Meta(
            ge=1,
            le=64,
            description="Number of replay server processes among which the tables are divided. The other replay "
            "settings apply to all of them together. A resumed run may have more shards, but not fewer.",
        ),
    ] = 1
    dataset: Annotated[
        str,
        Meta(description="Id of a local Minari data set. Half of each batch comes from it, or without actors all."),
    ] = ""
    dataset_tables: Annotated[
        dict[str, Annotated[int, Meta(ge=1, le=MAX_CAPACITY)]],
        Meta(description="The tables that hold the data set, and the items of each. The launch fills this in."),
    ] = {}


class LearnerSettings(Section, frozen=True):
    count: Annotated[
        int,
        Meta(
            ge=1,
            le=256,
            description="Number of data-parallel learner processes. Each batch is divided equally among them.",
        ),
    ] = 1
    batch_size: Annotated[
        int,
        Meta(
            ge=1,
            le=2**20,
            description="Number of items in the batch of one update, for each task and over all learners together.",
        ),
    ] = 128
    max_batch_growth: Annotated[
        int,
        Meta(
            ge=1,
            le=1024,
            description="Under a `max_lag`, the largest factor by which the batch grows to give more actors room to "
            "play. It is 1 in a new run that gives `learner.batch_size`.",
        ),
    ] = 8
    learning_rate: Annotated[Schedule, Meta(description="The optimizer's learning rate.")] = Schedule(
        start=3e-4, end=3e-4
    )
    max_grad_norm: Annotated[
        float,
        Meta(
            ge=0,
            description="Largest global L2 norm of the gradient, above which it is scaled down. 0 turns clipping off.",
        ),
    ] = 10.0
    device: Annotated[
        Device,
        Meta(
            description="Device that the learner trains on: `cpu`, `cuda`, `cuda:N`, or `auto` for CUDA if there is a "
            "usable GPU."
        ),
    ] = "auto"
    precision: Annotated[
        Literal["auto", "float32", "bfloat16"],
        Meta(
            description="Floating-point precision of training. `bfloat16` is mixed precision with float32 weights, "
            "and `auto` uses it where the device has hardware for it. On such hardware AlphaZero's self- "
            "play uses bfloat16 too, unless this is `float32`."
        ),
    ] = "auto"
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | Literal["auto"],
        Meta(
            description="Number of CPU threads that each learner uses for torch. `auto` adds threads while cores are "
            "idle and that makes more updates. It is 1 in `--serial`."
        ),
    ] = "auto"
    compile: Annotated[
        Literal["auto"] | bool,
        Meta(
            description="If true, compile updates and policies on a CPU, and capture them as graphs on CUDA. `auto` "
            "does so where the rest of the run repays it."
        ),
    ] = "auto"
    prefetch: ClassVar[int] = 6  # the most batches that one read asks for ahead. As many again may be in hand
    publish_every: Annotated[
        int,
        Meta(
            ge=0,
            description="Number of updates between publications of new weights to the actors. 0 publishes after each "
            "pass over a sweep table.",
        ),
    ] = 50
    checkpoint_seconds: Annotated[float, Meta(gt=0, description="Seconds between saves of `checkpoints/latest`.")] = (
        20.0
    )
    keep_every: Annotated[
        int,
        Meta(
            ge=1, description="Keep one in this many saved checkpoints as `checkpoints/step-N`, where N counts updates."
        ),
    ] = 5
    keep: Annotated[
        int,
        Meta(
            ge=0,
            description="Number of the newest `checkpoints/step-N` to keep. `step-0`, the untrained weights, always "
            "stays as well.",
        ),
    ] = 10
    log_seconds: Annotated[
        float,
        Meta(
            gt=0,
            description="Seconds between the learner's entries in `learner.log` and `metrics.jsonl`. A quick run "
            "has more, up to about ten in all.",
        ),
    ] = 5.0
    init_from: Annotated[
        str,
        Meta(
            description="Run folder or checkpoint file to warm-start from. Its layers are copied where their names "
            "and shapes match."
        ),
    ] = ""

    @property
    def first_threads(self) -> int:
        """The threads with which a learner starts."""
        return 1 if self.threads == "auto" else self.threads


class EvaluationSettings(Section, frozen=True):
    episodes: Annotated[
        int, Meta(ge=0, le=10**6, description="Number of episodes in each routine evaluation. 0 runs no evaluator.")
    ] = 10
    every: Annotated[
        int,
        Meta(
            ge=0,
            description="Evaluate at each multiple of this many environment steps, so that runs line up. 0 evaluates "
            "as often as `evaluation.share` allows.",
        ),
    ] = 0
    score: Annotated[
        str,
        Meta(
            min_length=1,
            description="What `checkpoints/best`, `stop.score` and sweeps go by: the mean `return`, the rate of "
            "`success`, or the mean of a statistic that the environment reports. Higher is better.",
        ),
    ] = "return"
    full_episodes: Annotated[
        int,
        Meta(
            ge=1,
            le=10**6,
            description="Number of episodes in a full evaluation, which must confirm `stop.score` before the run "
            "ends. A challenge of `checkpoints/best` plays at most this many for each side.",
        ),
    ] = 100
    epsilon: Annotated[
        float, Meta(ge=0, le=1, description="Probability of a random action during evaluation. 0 is greedy.")
    ] = 0.0
    max_steps: Annotated[
        int,
        Meta(
            ge=0,
            description="Number of steps after which an evaluation episode is cut off. 0: the environment's own time "
            "limit, or 100,000 if it declares none.",
        ),
    ] = 0
    opening_moves: Annotated[
        int,
        Meta(
            ge=0,
            le=1000,
            description="Number of random moves that open an evaluation game of two players. Each opening is played "
            "twice, once from each side.",
        ),
    ] = 2
    league_games: Annotated[
        int,
        Meta(
            ge=0,
            le=10**6,
            description="Rate a game of two players by a league of the run's networks, without search, in which one "
            "evaluation plays up to about this many games. 0 rates the searching agent against MCTS instead.",
        ),
    ] = 0
    video_every: Annotated[
        int, Meta(ge=0, description="Number of evaluations between recorded videos of an episode. 0 records none.")
    ] = 0
    share: Annotated[
        float,
        Meta(
            gt=0,
            le=1,
            description="Largest fraction of one CPU core that the evaluator may use, unless `evaluation.every` is "
            "set.",
        ),
    ] = 0.1

    def step_limit(self, declared: int | None = None) -> int:
        """The steps after which an episode is cut off, in an environment that has `declared` this time limit."""
        return self.max_steps or declared or ENDLESS_STEPS


class StopSettings(Section, frozen=True):
    minutes: Annotated[
        float,
        Meta(
            ge=0,
            le=1e9,
            description="End the run after this many minutes of wall time, start-up included. It waits up to 30 s "
            "longer for its first update. 0 is no limit.",
        ),
    ] = 0.0
    steps: Annotated[int, Meta(ge=0, description="End the run after this many environment steps. 0 is no limit.")] = 0
    updates: Annotated[int, Meta(ge=0, description="End the run after this many learner updates. 0 is no limit.")] = 0
    score: Annotated[
        float,
        Meta(
            ge=-1e300,
            description="End the run once a full evaluation reaches this `evaluation.score`, or this Elo rating in a "
            "game of two players.",
        ),
    ] = math.inf

    @property
    def has_budget(self) -> bool:
        return bool(self.minutes or self.steps or self.updates)

    def spent(self, seconds: float, steps: int, updates: int) -> float:
        """The fraction of the run's budget that is spent, by the limit that is nearest. 0 if there is no limit."""
        pairs = ((seconds / 60, self.minutes), (steps, self.steps), (updates, self.updates))
        return max((used / limit for used, limit in pairs if limit), default=0.0)

    def out_of_time(self, seconds: float, updates: int) -> bool:
        """Whether `minutes` have passed. A run that has made no update yet gets GRACE_SECONDS more."""
        return 0 < 60 * self.minutes <= (seconds if updates else seconds - GRACE_SECONDS)

    def ends(self, seconds: float, steps: int, updates: int) -> bool:
        return self.out_of_time(seconds, updates) or self.spent(0, steps, updates) >= 1

    def progress(self, seconds: float, steps: int, updates: int) -> float:
        """The position of schedules, from 0 to 1: the budget spent, or without a limit, steps of NOMINAL_STEPS."""
        return min(1.0, self.spent(seconds, steps, updates) if self.has_budget else steps / NOMINAL_STEPS)


class Settings(Section, frozen=True):
    """All settings of a run, as its config.toml holds them."""

    format: Annotated[int, Meta(description="Version of the config file's format.")] = FORMAT
    seed: Annotated[
        int,
        Meta(
            ge=0,
            le=2**62,
            description="The run's random seed, from which the seeds of all networks, environments and samplers "
            "derive.",
        ),
    ] = 0
    patience: Annotated[
        float,
        Meta(
            ge=0,
            le=1e9,
            description="Seconds that a process (actor, learner, replay server or evaluator) may hang before the "
            "supervisor restarts it. 0 never restarts one for hanging.",
        ),
    ] = 120.0
    trackers: Annotated[
        tuple[str | Tracker, ...],
        Meta(
            max_length=8,
            description="Trackers that get the run's metrics. Each is `wandb` or `module:Class`, or a table of such a "
            "`name` and its `kwargs`.",
        ),
    ] = ()
    env: EnvSettings = EnvSettings()
    algorithm: dict[str, Any] = {}  # `name`, and the settings that this algorithm declares
    actors: ActorSettings = ActorSettings()
    replay: ReplaySettings = ReplaySettings()
    learner: LearnerSettings = LearnerSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    stop: StopSettings = StopSettings()

    @property
    def offline(self) -> bool:
        """Whether the run learns from its data set alone."""
        return bool(self.replay.dataset) and not (self.actors.count or self.actors.auto_max or self.actors.serve_act)

    def check(self) -> None:
        """Refuse settings that contradict each other."""
        self.env.check()
        if self.learner.batch_size % self.learner.count:
            raise InputError(
                f"learner.batch_size ({self.learner.batch_size:,}) cannot be shared equally "
                f"by {self.learner.count} learners"
            )
        if self.stop.score < math.inf and not self.evaluation.episodes:
            raise InputError("stop.score needs an evaluator: raise evaluation.episodes, or set stop.score = inf")
        if self.evaluation.score != "return" and not self.evaluation.episodes:
            raise InputError("evaluation.score needs an evaluator: raise evaluation.episodes")
        if not self.replay.dataset:  # a launch checks this once it has read the data set
            self.check_gate()

    def check_gate(self, stored: int = 0) -> None:
        """Refuse a `replay.min_size` that is never reached, although a data set gives `stored` items."""
        if self.replay.min_size > self.replay.capacity:
            raise InputError(
                f"replay.min_size ({self.replay.min_size:,}) is above replay.capacity "
                f"({self.replay.capacity:,}), so learning could never start"
            )
        if 0 < self.stop.steps <= self.replay.min_size - stored:
            with_stored = f", with the data set's {stored:,} items," if stored else ""
            raise InputError(
                f"stop.steps ({self.stop.steps:,}){with_stored} is not above replay.min_size "
                f"({self.replay.min_size:,}), so learning could never start"
            )
