"""The position of a run's schedules, such as that of the learning rate."""

from protocol.settings import StopSettings


class ScheduleClock:
    """Gives the schedules' progress. Under `stop.minutes`, the time before each launch's first update does not count.

    `trained_seconds` is the time that has counted in earlier launches.
    """

    def __init__(self, stop: StopSettings, trained_seconds: float) -> None:
        self._stop = stop
        self._earlier_seconds = trained_seconds
        self._first_update_at: float | None = None

    def start(self, seconds: float) -> None:
        """Note an update at `seconds` on the run's clock. Only the first call has an effect."""
        if self._first_update_at is None:
            self._first_update_at = seconds

    def trained_seconds(self, seconds: float) -> float:
        """The time that has counted, when the run's clock shows `seconds`."""
        if self._first_update_at is None:
            return self._earlier_seconds
        return self._earlier_seconds + seconds - self._first_update_at

    def progress(self, seconds: float, env_steps: int, updates: int) -> float:
        """The position from 0 to 1, by the limit that is nearest."""
        progress = self._stop.progress(0, env_steps, updates)
        trained = self.trained_seconds(seconds)
        if self._stop.minutes and trained > 0:
            remaining = max(0.0, 60 * self._stop.minutes - seconds)
            progress = max(progress, trained / (trained + remaining))
        return progress
