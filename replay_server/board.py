"""What clients tell the server for others to read: episode results, and reports on themselves."""

import math
import time
from collections import deque
from statistics import fmean

from protocol.errors import InputError
from protocol.messages import MAX_ACTORS, MAX_TASKS, Episode, Report, Results

REPORT_SECONDS = 10.0


class Scores:
    def __init__(self) -> None:
        self._recent: deque[Episode] = deque(maxlen=100)
        self._episodes = 0
        self._best = -math.inf

    def add_episodes(self, episodes: list[Episode]) -> None:
        self._recent.extend(episodes)
        self._episodes += len(episodes)
        self._best = max([self._best, *(episode.score for episode in episodes)])

    def results(self) -> Results | None:
        if not self._recent:
            return None
        statistics: dict[str, list[float]] = {}
        for episode in self._recent:
            for name, value in episode.statistics.items():
                statistics.setdefault(name, []).append(value)
        return Results(
            episodes=self._episodes,
            mean_return=fmean(episode.score for episode in self._recent),
            best_return=self._best,
            mean_length=fmean(episode.length for episode in self._recent),
            statistics={name: fmean(values) for name, values in statistics.items()},
        )


class Board:
    def __init__(self) -> None:
        self.scores = Scores()  # of all tasks together
        self._tasks: dict[str, Scores] = {}
        self._reports: dict[object, tuple[float, Report]] = {}

    def add_episodes(self, episodes: list[Episode], task: str) -> None:
        if task:
            if task not in self._tasks and len(self._tasks) >= MAX_TASKS:
                raise InputError(f"results are kept for at most {MAX_TASKS} tasks")
            self._tasks.setdefault(task, Scores()).add_episodes(episodes)
        self.scores.add_episodes(episodes)

    def task_results(self) -> dict[str, Results]:
        return {task: results for task, scores in self._tasks.items() if (results := scores.results())}

    def add_report(self, client: object, report: Report) -> None:
        self._reports.pop(client, None)
        self._reports[client] = (time.monotonic(), report)
        if len(self._reports) > 2 * MAX_ACTORS:
            del self._reports[next(iter(self._reports))]

    def reports(self) -> list[Report]:
        """Of the clients heard from lately, the newest last."""
        oldest = time.monotonic() - REPORT_SECONDS
        self._reports = {client: entry for client, entry in self._reports.items() if entry[0] > oldest}
        return [report for _, report in self._reports.values()]
