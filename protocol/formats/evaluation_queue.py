"""The weights that wait to be evaluated under `evaluation.every`, as files in `checkpoints/to-evaluate`.

The learner adds them and the evaluator removes them. So each multiple of `evaluation.every`, a mark, is scored with the
weights of that moment, however far the evaluator lags, and a kill or a resume loses none.
"""

import torch

from protocol.formats.checkpoint import Checkpoint, Counters, Tensors
from protocol.formats.run_folder import RunFolder
from protocol.messages import WeightsInfo


class EvaluationQueue:
    """Each file is a checkpoint, named START-STOP-STEP after the marks that passed between two updates."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._path = folder.checkpoints / "to-evaluate"

    def waiting(self) -> list[range]:
        """The marks of each file, oldest first."""
        names = (path.name.split("-") for path in self._path.glob("[0-9]*-*-*"))
        return sorted((range(*map(int, name)) for name in names), key=lambda marks: marks.start)

    def last_evaluated(self) -> int:
        """The environment steps of the newest evaluation in metrics.jsonl, or -1 if there is none."""
        return max((row["env_steps"] for row in self._folder.recorded("evaluation")), default=-1)

    def last_mark(self) -> int:
        """The highest count of environment steps that is waiting or evaluated, or -1 if there is none."""
        waiting = [marks[-1] for marks in self.waiting()]  # first, as the evaluator records before it removes
        return max([*waiting, self.last_evaluated()])

    def add(self, marks: range, seconds: float, info: WeightsInfo, networks: Tensors) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        state = {"seconds": torch.tensor(seconds, dtype=torch.float64)}
        Checkpoint(Counters(info, info.updates, info.env_steps), networks, state).write(self._path / _name(marks))

    def read(self, marks: range) -> tuple[Checkpoint, float]:
        """The weights of these marks, and the run's wall time when they were added."""
        checkpoint = Checkpoint.read(self._path / _name(marks))
        return checkpoint, float(checkpoint.state["seconds"])

    def remove(self, marks: range) -> None:
        (self._path / _name(marks)).unlink()


def _name(marks: range) -> str:
    return f"{marks.start}-{marks.stop}-{marks.step}"
