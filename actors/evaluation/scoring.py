"""What every way of evaluating a policy offers, and how noisy scores are compared."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from torch import nn

from actors.environments.info_columns import SUCCESS
from actors.environments.side_by_side.choice import processes_for
from actors.environments.side_by_side.processes import Calls, Processes
from actors.evaluation.lanes import Lane, play_in_lanes
from actors.evaluation.play import Arena, OnStep, Results, Work, play, unwatched
from actors.evaluation.video import Recording
from protocol.formats.checkpoint import Checkpoint, load_into
from protocol.formats.metrics import CHOSEN_SCORE, format_score, prefix_collisions
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.policy import Explore
from protocol.process.lifecycle import building
from protocol.process.meters import Heartbeat, mean_statistics
from protocol.process.role import RoleContext
from protocol.settings import EvaluationSettings, Section
from protocol.transport.packing import Array

A = TypeVar("A", bound=Arena[Any])
Seed = np.random.SeedSequence
# Plays the loaded weights again, and gives each episode's score. It takes the update count of those weights if they
# are not the ones just assessed, the number of episodes, and a seed that decides them.
Rematch = Callable[[int | None, int, int], Work[Array]]
LoadRun = Callable[[str], tuple[Algorithm[Section], nn.ModuleDict]]  # from the path of another run
MAX_ENVIRONMENTS = 100
CLEAR_ERRORS = 3.0  # standard errors. More than the usual 2, as a challenge looks at the difference after every round
# These keys mark the result of a match or of a multi-task run, so an environment's statistics must not use them.
OTHER_RESULT_KEYS = ("elo", "elo_interval", "against", "tasks", "sampled", "greedy_return", "sampled_return")


@dataclass(frozen=True)
class EvalResult:
    """The outcome of evaluating one set of weights."""

    score: float  # what `stop.score` is compared with
    beats_best: bool  # the weights are at least as good as those in checkpoints/best
    values: dict[str, float]  # for metrics.jsonl
    text: str  # for the log
    tasks: Mapping[str, "EvalResult"] = field(default_factory=dict)  # each task's result, in a multi-task run
    rematch: Rematch | None = None  # for a noisy score that did not come from playing against `best`
    watched: Callable[[], Recording] | None = None  # draws one of the episodes that gave the score


# Scores the weights that the evaluator has loaded. It takes their update count, the number of episodes, and `best`.
Scorer = Callable[[int, int, Checkpoint | None], Work[EvalResult]]


class ScorerContext(NamedTuple):
    """What the evaluator gives a scorer."""

    role: RoleContext
    seed: Seed
    heartbeat: Heartbeat
    env_steps: Callable[[], int]  # on which the loaded weights were trained


class Mode(ABC):
    """How one task's policy is evaluated and recorded, both during training and by `repertory eval`."""

    always_samples = False  # whether it ignores `explore`

    def __init__(self, algorithm: Algorithm[Section], networks: nn.ModuleDict) -> None:
        self.algorithm = algorithm
        self.networks = networks
        self.run = algorithm.run
        self.task = algorithm.task

    @abstractmethod
    def scorer(self, context: ScorerContext) -> Scorer:
        """The scorer that the evaluator uses throughout a run."""

    @abstractmethod
    def evaluate(
        self, episodes: int, seed: Seed, explore: Explore | None, against: str | None, load_run: LoadRun
    ) -> dict[str, Any]:
        """Play `episodes` once, and return the summary. `against` is `mcts:N`, `gtp:COMMAND` or another run."""

    @abstractmethod
    def record(self, seed: Seed, explore: Explore | None, max_steps: int = 0) -> Work[Recording]:
        """Record one episode. `max_steps` cuts a single agent's off sooner than an evaluation would."""

    def close(self) -> None:  # noqa: B027 - a board game has none
        """Close any environments. A later evaluation builds new ones."""


class KeptArena(Generic[A]):
    """Keeps environments between evaluations. A user who can afford few of them sets `actors.environments`.

    `build` makes an arena of so many environments, and `build_lane` that of one which has a process of its own.
    """

    def __init__(
        self, algorithm: Algorithm[Section], build: Callable[[int], A], build_lane: Callable[[Calls], A]
    ) -> None:
        self.repeatable = False  # whether timing must decide nothing, as in a serial run
        self.processes: Processes | None = None
        self._algorithm = algorithm
        self._most = min(algorithm.run.actors.environments, MAX_ENVIRONMENTS)
        self._build = build
        self._build_lane = build_lane
        self._arenas: list[A] = []

    def for_games(self, games: int) -> list[A]:
        """The one arena, or that of each lane."""
        count = min(games, self._most)
        if sum(arena.count for arena in self._arenas) < count:
            self.close()
            with building():
                self.processes = processes = processes_for(self._algorithm, count, self.repeatable)
                if processes:
                    self._arenas = [self._build_lane(Lane(processes, index)) for index in range(count)]
                else:
                    self._arenas = [self._build(count)]
        return self._arenas

    def play(
        self, players: Callable[[int], Sequence[Any]], seating: Array, seed: Seed, on_step: OnStep = unwatched
    ) -> Work[Results]:
        """As `play`. `players` gives those of a lane, or with 0 those of the one arena."""
        arenas = self.for_games(len(seating))
        if self.processes:
            return play_in_lanes(self.processes, arenas, players, seating, seed, on_step)
        return play(arenas[0], players(0), seating, seed, on_step)

    def close(self) -> None:
        arenas, self._arenas = self._arenas, []
        for arena in arenas:
            arena.close()


def with_statistics(values: dict[str, float], results: Results, *reserved: str) -> dict[str, float]:
    """Add the mean of each statistic that the environment reported, under a name that is not taken."""
    taken = {*values, *OTHER_RESULT_KEYS, CHOSEN_SCORE, *reserved}
    return prefix_collisions(mean_statistics(results.statistics), taken, "statistics/") | values


def chosen_score(results: Results, settings: EvaluationSettings) -> dict[str, float]:
    """The value under CHOSEN_SCORE, unless `evaluation.score` is the return."""
    return {} if settings.score == "return" else {CHOSEN_SCORE: float(results.scored_by(settings.score).mean())}


def score_remark(values: Mapping[str, float], settings: EvaluationSettings) -> str:
    """What begins an evaluation's line, if `values` have a chosen score."""
    if CHOSEN_SCORE not in values:
        return ""
    unreported = (
        " (no episode's info has `is_success`)" if settings.score == "success" and SUCCESS not in values else ""
    )
    return f"{settings.score} {format_score(values[CHOSEN_SCORE])}{unreported}, "


def exploring(seed: Seed | int) -> Explore:
    """For a policy that is to sample its actions as an actor's does."""
    return Explore(np.random.default_rng(seed), rank=np.zeros(1))


def beats_best(score: float, best: Checkpoint | None) -> bool:
    return best is None or best.counters.score is None or score >= best.counters.score


def differ(ours: Array, theirs: Array, errors: float) -> bool:
    """Whether the means of two sides' scores on the same seeds lie more than so many standard errors apart."""
    gaps = ours - theirs
    noise = gaps.std(ddof=1) / math.sqrt(len(gaps)) if len(gaps) > 1 else 0
    return bool(abs(gaps.mean()) > errors * noise)


def all_tasks(scorers: Mapping[str, Scorer], updates: int, episodes: int, best: Checkpoint | None) -> Work[EvalResult]:
    """Score a multi-task run by the mean of its tasks' scores."""
    results = {}
    for task, scorer in scorers.items():
        results[task] = yield from scorer(updates, episodes, None)
    score = fmean(result.score for result in results.values())

    def rematch(earlier: int | None, episodes: int, seed: int) -> Work[Array]:
        scores = []
        for result in results.values():
            assert result.rematch
            scores.append((yield from result.rematch(earlier, episodes, seed)))
        return np.asarray(np.mean(scores, axis=0))

    text = f"{format_score(score)} on average over {len(results)} tasks"
    watched = next(iter(results.values())).watched
    names = {"mean_return", CHOSEN_SCORE}.intersection(*(result.values for result in results.values()))
    values = {name: fmean(result.values[name] for result in results.values()) for name in sorted(names)}
    return EvalResult(score, beats_best(score, best), values, text, results, rematch, watched)


@dataclass(frozen=True)
class Verdict:
    """The mean scores of both sides, over `episodes` each."""

    challenger: float
    holder: float
    episodes: int


def challenge(
    rematch: Rematch,
    networks: nn.Module,
    best: Checkpoint,
    settings: EvaluationSettings,
    env_steps: int,
    heartbeat: Heartbeat,
    random: np.random.Generator,
) -> Work[Verdict]:
    """Play rounds of `settings.episodes` with the weights in `networks`, and with `best`, until one side clearly leads.

    It also ends at `settings.full_episodes`, or once it has taken the evaluator's share of the run's `env_steps`.
    The highest of many noisy scores is mostly luck, so both sides play the same fresh seeds.
    """
    own = {name: tensor.clone() for name, tensor in networks.state_dict().items()}
    most_work = heartbeat.work + settings.share * env_steps
    ours, theirs = np.zeros(0), np.zeros(0)
    while True:
        seed = int(random.integers(2**62))
        ours = np.append(ours, (yield from rematch(None, settings.episodes, seed)))
        load_into(networks, best.networks, "checkpoints/best")
        theirs = np.append(theirs, (yield from rematch(best.counters.updates, settings.episodes, seed)))
        networks.load_state_dict(own)
        settled = len(ours) > 1 and (np.array_equal(ours, theirs) or differ(ours, theirs, CLEAR_ERRORS))
        if settled or len(ours) >= settings.full_episodes or heartbeat.work >= most_work:
            return Verdict(float(ours.mean()), float(theirs.mean()), len(ours))
