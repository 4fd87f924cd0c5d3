"""Decides whether copies are played in turn or side by side, and says so in a run's log."""

from collections.abc import Sequence
from functools import partial

from actors.environments.side_by_side import one_agent, several_agents
from actors.environments.side_by_side.processes import Processes
from protocol.errors import InputError
from protocol.formats.spaces import Spaces
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.members import member_tasks
from protocol.process.kept import close_kept
from protocol.settings import Section

MAX_PROCESSES = 256  # for one role


def _spaces(algorithm: Algorithm[Section]) -> Spaces | None:
    """What the trial found, or None if the task has no copies that could be played apart."""
    task = next(iter(algorithm.members.values())).task
    return None if task.outside else task.spaces


def side_by_side(algorithm: Algorithm[Section], count: int, repeatable: bool) -> bool:
    """Whether `count` copies get a process each. A `repeatable` run ignores what a stopwatch has found."""
    setting, spaces = algorithm.run.actors.concurrent, _spaces(algorithm)
    if spaces is None or count == 1:
        return False
    if setting == "auto":
        return spaces.waits and not (spaces.shared or repeatable) and count <= MAX_PROCESSES
    if setting and count > MAX_PROCESSES:
        raise InputError(
            f"actors.concurrent gives each copy a process, so actors.environments must be at most {MAX_PROCESSES}, "
            f"not {count:,}. For more copies, raise actors.count"
        )
    return setting


def processes_for(
    algorithm: Algorithm[Section], count: int, repeatable: bool, info_keys: Sequence[str] = ()
) -> Processes | None:
    """Start `count` copies in processes of their own, or return None if they are to take turns in this one."""
    if not side_by_side(algorithm, count, repeatable):
        return None
    run = algorithm.run
    close_kept(run.env.name)
    if algorithm.task.agents:
        build = partial(several_agents.build, run.env, member_tasks(algorithm))
        return Processes(run, build, count, together=repeatable)
    assert algorithm.task.spaces
    return Processes(run, partial(one_agent.build, run, algorithm.task.spaces, info_keys), count, together=repeatable)


def concurrency_notices(algorithm: Algorithm[Section]) -> list[str]:
    """Lines for the log on what "auto" does with an environment that waits. Refuses too many processes."""
    actors, spaces = algorithm.run.actors, _spaces(algorithm)
    apart = side_by_side(algorithm, actors.environments, repeatable=False)
    if not (spaces and spaces.waits and actors.concurrent == "auto" and actors.environments > 1):
        return []
    if apart:
        outcome = "so its copies wait side by side, each in a process. In --serial that takes actors.concurrent = true"
    elif spaces.shared:
        outcome = (
            f"but it changes {spaces.shared}, which its copies share, so they take turns. "
            "If each may have its own, set actors.concurrent = true"
        )
    else:
        outcome = f"but its copies take turns, as actors.environments is above {MAX_PROCESSES}"
    return [f"{algorithm.task.name} mostly waits, {outcome}"]
