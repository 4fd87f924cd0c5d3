"""`--trials`: Optuna proposes each trial's values, and says which trials to stop early.

Its study lives in memory. A sweep that carries on rebuilds it from sweep.toml and the runs' metrics.
"""

from collections.abc import Mapping

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from repertory._sweep.space import Range, Space, Values

RANDOM_TRIALS = 5  # before the sampler starts to model the scores
TRIALS_BEFORE_PRUNING = 3
TENTHS_BEFORE_PRUNING = 3  # of a run's budget


class Search:
    """A tree-structured Parzen estimator with median pruning. Trials are known by their number in the sweep."""

    def __init__(self, space: Space, seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._space = space
        self._distributions = {key: _distribution(one) for key, one in space.items()}
        self._study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=seed % 2**32),
            pruner=optuna.pruners.MedianPruner(TRIALS_BEFORE_PRUNING, TENTHS_BEFORE_PRUNING),
        )
        self._trials: dict[int, optuna.Trial] = {}
        self._reported: set[tuple[int, int]] = set()

    def propose(self, number: int) -> Values:
        """Choose the values of a new trial."""
        trial = self._trials[number] = self._study.ask(self._distributions)
        chosen = trial.params
        return {key: chosen[key] if isinstance(one, Range) else one[chosen[key]] for key, one in self._space.items()}

    def adopt(self, number: int, values: Values) -> None:
        """Take in a trial that an earlier launch of the sweep proposed."""
        space = self._space.items()
        self._study.enqueue_trial(
            {key: values[key] if isinstance(one, Range) else one.index(values[key]) for key, one in space}
        )
        self.propose(number)

    def report(self, number: int, scores: Mapping[int, float]) -> None:
        """Note a trial's scores so far, by the tenths of its budget that were spent."""
        for tenths, score in scores.items():
            if (number, tenths) not in self._reported:
                self._reported.add((number, tenths))
                self._trials[number].report(score, tenths)

    def is_poor(self, number: int) -> bool:
        """Whether the trial's best score so far is below the median of the finished trials at its stage."""
        return self._trials[number].should_prune()

    def end(self, number: int, score: float | None, pruned: bool) -> None:
        """A trial with no score has failed."""
        trial = self._trials.pop(number)
        if pruned:
            self._study.tell(trial, state=TrialState.PRUNED)
        elif score is None:
            self._study.tell(trial, state=TrialState.FAIL)
        else:
            self._study.tell(trial, score)


def _distribution(one: Range | list[object]) -> BaseDistribution:
    if not isinstance(one, Range):
        return CategoricalDistribution(range(len(one)))  # by index, as Optuna takes no lists or tables as choices
    if one.whole:
        return IntDistribution(int(one.low), int(one.high), one.log)
    return FloatDistribution(one.low, one.high, one.log)
