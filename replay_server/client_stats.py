"""Statistics that clients send for STATUS to show: episode results, and each client's report on itself."""

import math
import time
from collections import deque
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean

from protocol.errors import InputError
from protocol.messages import MAX_ACTORS, MAX_TASKS, Episode, Report, Results
from protocol.process.meters import Rate, mean_statistics

# The first episodes to end are the shortest, which flatters a task whose goal ends them, and later ones show learning.
# So the starting level is the lowest mean of the first episodes, over these numbers of them.
FEWEST_FIRST, MOST_FIRST = 20, 100
REPORT_SECONDS = 10.0  # a client that is silent for longer is left out of STATUS


class Scores:
    """The first and the last episodes, the count of all episodes, and the best return."""

    def __init__(self) -> None:
        self._recent: deque[Episode] = deque(maxlen=100)
        self._first_scores: list[float] = []
        self._episodes = 0
        self._best = -math.inf
        self._errors = 0
        self._last_error = ""

    def add_episodes(self, episodes: list[Episode]) -> None:
        self._recent.extend(episodes)
        self._first_scores += [episode.score for episode in episodes[: MOST_FIRST - len(self._first_scores)]]
        self._episodes += len(episodes)
        self._best = max([self._best, *(episode.score for episode in episodes)])
        for episode in episodes:
            if episode.error:
                self._errors += 1
                self._last_error = episode.error

    def results(self) -> Results | None:
        if not self._recent:
            return None
        scores = [episode.score for episode in self._recent]
        mean = fmean(scores)
        first_means = [total / count for count, total in enumerate(accumulate(self._first_scores), 1)]
        return Results(
            episodes=self._episodes,
            mean_return=mean,
            std_return=math.dist(scores, [mean] * len(scores)) / math.sqrt(len(scores)),  # squares could overflow
            best_return=self._best,
            mean_length=fmean(episode.length for episode in self._recent),
            statistics=mean_statistics(episode.statistics for episode in self._recent),
            errors=self._errors,
            last_error=self._last_error,
            first_return=min(first_means[FEWEST_FIRST - 1 :], default=None),
        )


@dataclass(slots=True)
class _Client:
    """The latest report of one client."""

    last_heard: float
    report: Report
    steps: int = 0
    rate: Rate | None = None  # measures steps per second, for a writer that sends no reports of its own


class ClientStats:
    """Episode results, overall and for each task, and the reports of the clients that were heard from lately."""

    def __init__(self) -> None:
        self.scores = Scores()  # of all tasks together
        self._tasks: dict[str, Scores] = {}
        self._clients: dict[object, _Client] = {}

    def add_episodes(self, episodes: list[Episode], task: str) -> None:
        if task:
            if task not in self._tasks and len(self._tasks) >= MAX_TASKS:
                raise InputError(f"results are kept for at most {MAX_TASKS} tasks")
            self._tasks.setdefault(task, Scores()).add_episodes(episodes)
        self.scores.add_episodes(episodes)

    def task_results(self) -> dict[str, Results]:
        return {task: results for task, scores in self._tasks.items() if (results := scores.results())}

    def add_report(self, client: object, report: Report) -> None:
        self._mark_heard(client, _Client(0.0, report))

    def add_steps(self, client: object, host: str, steps: int) -> None:
        """Count a writer's environment steps. One that sends no report is shown as an outside actor."""
        known = self._clients.get(client) or _Client(0.0, Report("actor", host=host, outside=True), rate=Rate())
        if known.rate and steps:
            known.steps += steps
            self._mark_heard(client, known)

    def _mark_heard(self, client: object, entry: _Client) -> None:
        """Move the client to the end of the dict, whose first entry is dropped when there are too many."""
        self._clients.pop(client, None)
        self._clients[client] = entry
        entry.last_heard = time.monotonic()
        if len(self._clients) > 2 * MAX_ACTORS:
            del self._clients[next(iter(self._clients))]

    def reports(self) -> list[Report]:
        """The reports of the last REPORT_SECONDS, newest last."""
        oldest = time.monotonic() - REPORT_SECONDS
        self._clients = {client: entry for client, entry in self._clients.items() if entry.last_heard > oldest}
        for entry in self._clients.values():
            if entry.rate:
                entry.report.rate = entry.rate.measure(entry.steps)
        return [entry.report for entry in self._clients.values()]
