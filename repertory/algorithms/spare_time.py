"""More updates for each step, where a slow simulator leaves the learner time for them."""

from protocol.interfaces.choices import Choice, Trials
from protocol.settings import Settings

UPDATE_SECONDS = 0.015  # about what one update of the efficient presets takes
MOST_UPDATES_PER_STEP = 8


def spare_time_choices(run: Settings, trials: Trials, samples_per_insert: float) -> list[Choice]:
    """`samples_per_insert` is what the run gets otherwise."""
    # The copies may step side by side.
    seconds = trials.step_seconds() / (run.actors.environments * max(1, run.actors.count))
    updates = min(MOST_UPDATES_PER_STEP, int(seconds / UPDATE_SECONDS))
    if not 0 < samples_per_insert < updates * run.learner.batch_size:
        return []
    reason = f"The learner has time for {updates} updates while the simulator takes a step"
    return [Choice({"replay.samples_per_insert": updates * run.learner.batch_size}, reason)]
