"""How a run keeps within `env.instances`, and when its evaluator must take turns with an actor on one simulator."""

from actors.environments.simulators import is_batched
from protocol.messages import MAX_ACTORS
from protocol.settings import EnvSettings, Settings


def is_scarce(settings: EnvSettings) -> bool:
    """Whether the users of the environment in one process pass it on, and do not each build their own."""
    return bool(settings.instances) or is_batched(settings)


def instances_per_actor(run: Settings) -> int:
    """What one actor has open, over all tasks. An evaluator that has its own needs at most as many."""
    return sum(1 if is_batched(env) else run.actors.environments for env in run.env.each())


def takes_turns(run: Settings, serial: bool = False) -> bool:
    """Whether the evaluator has no environments of its own, and so borrows those of the first actor, in its process."""
    actors = run.actors.most
    if not (actors and run.evaluation.episodes):
        return False
    if run.env.instances and run.env.instances < (actors + 1) * instances_per_actor(run):
        return True
    return serial and any(map(is_batched, run.env.each()))


def most_actors(run: Settings, serial: bool = False) -> int:
    """The largest number of actors that `env.instances` leaves room for."""
    if not run.env.instances:
        return MAX_ACTORS
    room = run.env.instances // instances_per_actor(run)
    return room - 1 if run.evaluation.episodes and not takes_turns(run, serial) else room
