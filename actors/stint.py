"""Finds the breaks in a runner's play, at which its environments can go to the evaluator with the least loss."""

# An episode that has no time limit is interrupted only after this many steps.
PATIENT_STEPS = 1000


class Stint:
    """Counts what `copies` environments have played since they were reset.

    No break comes before each has, on average, played a whole episode, or training might never see how one ends. It
    then follows an episode's `last` row, or with `unrolls` the end of one, as a short one would fill a whole place.
    """

    def __init__(self, copies: int, unrolls: bool, time_limit: int | None) -> None:
        self.at_a_break = True  # nothing has been played yet
        self._unrolls = unrolls
        self._longest = time_limit or PATIENT_STEPS
        self._episodes_due = copies
        self._steps_without_end = 0
        self._just_ended = False

    def add(self, episodes: int, sent: bool) -> None:
        """Count a step, which has ended so many episodes. `sent` says whether it completed any chunks."""
        between = sent if self._unrolls else self._just_ended
        endless = self._steps_without_end > self._longest
        self.at_a_break = (between and self._episodes_due <= 0) or (sent and endless)
        self._episodes_due -= episodes
        self._just_ended = episodes > 0
        self._steps_without_end = 0 if episodes else self._steps_without_end + 1
