"""A sweep's progress: a line for each event, and in a terminal a bar for the sweep and for each run under way."""

from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

from protocol.formats.metrics import format_score
from protocol.formats.run_folder import RunStatus


class SweepProgress:
    """Use it as a context manager. `runs` is the number of runs in the whole sweep."""

    def __init__(self, runs: int) -> None:
        self.runs = runs
        self._ended = 0
        columns = (TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
        self._bars = Progress(*columns, TextColumn("{task.fields[score]}"), transient=True, refresh_per_second=2)
        self._bars.disable = not self._bars.console.is_terminal
        self._whole = self._bars.add_task("sweep", total=runs, score="")
        self._under_way: dict[str, TaskID] = {}

    def __enter__(self) -> None:
        self._bars.start()

    def __exit__(self, *exception: object) -> None:
        self._bars.stop()

    def say(self, line: str) -> None:
        self._bars.console.out(f"[{self._ended}/{self.runs}] {line}", highlight=False)

    def add(self, runs: int) -> None:
        """Correct the number of runs in the whole sweep by this many."""
        self.runs += runs
        self._bars.update(self._whole, total=self.runs)

    def skip(self, runs: int) -> None:
        """Count runs that will not be started, as they have finished before or are no longer wanted."""
        self._ended += runs
        self._bars.update(self._whole, completed=self._ended)

    def show(self, name: str, status: RunStatus | None) -> None:
        if name not in self._under_way:
            self._under_way[name] = self._bars.add_task(name, total=1, score="")
        if status:
            self._bars.update(self._under_way[name], completed=status.progress, score=_score(status))

    def end(self, name: str, status: RunStatus | None, error: str) -> None:
        if name in self._under_way:
            self._bars.remove_task(self._under_way.pop(name))
        self.skip(1)
        if error:
            self.say(f"{name} failed: {error}")
        elif status:
            self.say(f"{name} {status.state} after {status.env_steps:,} env steps, {_score(status) or 'unscored'}")


def _score(status: RunStatus) -> str:
    return "" if status.score is None else f"score {format_score(status.score)}"
