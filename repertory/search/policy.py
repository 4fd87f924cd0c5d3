"""The policy that acts by searching, in either the game's rules or a learned model."""

import numpy as np

from protocol.interfaces.policy import Decision, Explore, Prediction
from protocol.interfaces.task import Situation, Task
from protocol.transport.packing import Array
from repertory.search.loop import Model, SearchExtension, SearchSettings, search


class SearchPolicy:
    """Runs a new search for each move: self-play's with `explore`, and evaluation's without.

    Each decision has two columns for replay: the search's `policy`, [games, actions], and its `value`, [games].
    """

    def __init__(
        self,
        model: Model,
        task: Task,
        settings: SearchSettings,
        explore: Explore | None,
        extension: SearchExtension | None = None,
    ) -> None:
        self._model = model
        self._actions = task.actions
        self._value_unit = task.value_unit
        self._settings = settings
        self._extension = extension
        self._exploring = explore is not None
        self._random = explore.random if explore else np.random.default_rng(0)
        self._moves_played: Array = np.zeros(1, np.int64)  # in each game

    def act(self, situation: Situation, progress: float) -> Decision:
        temperature = None
        if self._exploring:
            # A match asks only about the games in which it is this player's turn, so their number changes.
            self._moves_played = np.where(situation.first, 0, np.resize(self._moves_played, len(situation.first)) + 1)
            sampling = self._moves_played < (self._settings.temperature_moves or np.inf)
            temperature = np.where(sampling, self._settings.temperature.at(progress), 0.0)
        tree = self._model.root(situation, self._random)
        result = search(self._model, tree, self._settings, self._actions, self._random, temperature, self._extension)
        policy = result.policy.astype(np.float16)
        value = result.value.astype(np.float32)
        return Decision(result.move, {"policy": policy, "value": value})

    def predict(self, situation: Situation) -> Prediction:
        """The policy and the value that evaluation's search finds."""
        random = np.random.default_rng(0)
        tree = self._model.root(situation, random)
        result = search(self._model, tree, self._settings, self._actions, random, None, self._extension)
        return Prediction(result.policy, result.value * self._value_unit)
