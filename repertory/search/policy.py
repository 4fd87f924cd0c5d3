"""A search as a policy, whichever model it searches in."""

from collections.abc import Callable

import numpy as np

from protocol.algorithm import Decision, Explore
from protocol.task import Situation
from repertory.search.loop import Model, SearchSettings, search
from repertory.search.tree import Tree


class SearchPolicy:
    def __init__(
        self,
        model: Model,
        actions: int,
        settings: SearchSettings,
        explore: Explore | None,
        review: Callable[[Tree, int], None] | None = None,
    ) -> None:
        self._model, self._actions, self._settings, self._review = model, actions, settings, review
        self._exploring = explore is not None
        self._random = explore.random if explore else np.random.default_rng(0)
        self._moves = np.zeros(1, np.int64)  # of each game so far

    def act(self, situation: Situation, progress: float) -> Decision:
        settings, temperature = self._settings, None
        if self._exploring:
            self._moves = (self._moves + 1) * ~situation.first
            temperature = settings.temperature.at(progress) * (self._moves < (settings.temperature_moves or np.inf))
        tree = self._model.root(situation, self._random)
        result = search(self._model, tree, settings, self._actions, self._random, temperature, self._review)
        policy, value = result.policy.astype(np.float16), result.value.astype(np.float32)
        return Decision(result.move, {"policy": policy, "value": value})
