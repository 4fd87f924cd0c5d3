"""The role of an actor whose environments the evaluator needs too, because no others may be opened."""

from actors.actor import Actor
from actors.evaluation.evaluator import Evaluator
from protocol.interfaces.experiment import Experiment
from protocol.process.role import RoleContext


class TakingTurns:
    """An actor and the evaluator in one process, where a simulator passes between them and stays open.

    It finishes when the evaluator does.
    """

    def __init__(self, experiment: Experiment, role_context: RoleContext) -> None:
        self._actor = Actor(experiment, role_context)
        self._evaluator = Evaluator(experiment, role_context)
        self._evaluator.has_turn = False

    def step(self, wait: float) -> bool:
        actor, evaluator = self._actor, self._evaluator
        if not evaluator.step(wait if evaluator.has_turn else 0.0):
            return False
        if evaluator.wants_turn and not evaluator.has_turn and actor.at_a_break:
            actor.give_up_environments()
            evaluator.has_turn = True
        elif evaluator.has_turn and not evaluator.wants_turn:
            evaluator.close_environments()
            evaluator.has_turn = False
            actor.take_environments()
        if evaluator.has_turn:
            actor.report()
        else:
            actor.step(wait)
        return True

    def close(self) -> None:
        self._actor.close()
        self._evaluator.close()
