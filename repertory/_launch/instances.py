"""Fits a launch to `env.instances`, refuses one that would pass it, and says what it will do with the environment."""

from collections.abc import Container
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from actors.environments.instances import instances_per_actor, most_actors, takes_turns
from actors.environments.registry import find_game
from protocol.errors import InputError
from protocol.formats.run_folder import RunFolder
from protocol.settings import Settings
from repertory._launch.config import check_secrets

# For a new run in which an evaluation stops the training. The usual ones would leave hours between two scores.
EPISODES_IN_TURN = 5
SHARE_IN_TURN = 0.2


def fitted_to_instances(run: Settings, given: Container[str]) -> Settings:
    """Lower the copies of each actor, and then the actors, to what `env.instances` allows. What is `given` stays."""
    most = run.env.instances
    if not most:
        return run
    if any(map(find_game, run.env.each())):
        raise InputError(
            "env.instances is for simulators. A board game is played on states, of which a search has many"
        )
    actors = max(1, run.actors.count) if "actors.count" in given else 1
    copies = max(1, most // (actors * len(run.env.each())))
    fewer = _with_actors(run, environments=min(run.actors.environments, copies))
    # Fewer copies in one batched simulator would save no instance.
    if "actors.environments" not in given and instances_per_actor(fewer) < instances_per_actor(run):
        run = fewer
    room = most // instances_per_actor(run)
    if "actors.count" not in given:
        run = _with_actors(run, count=min(run.actors.count, max(1, room)))
    check_instances(run)
    return run


def _with_actors(run: Settings, **values: Any) -> Settings:
    return replace(run, actors=replace(run.actors, **values))


def with_evaluations_in_turn(run: Settings, given: Container[str]) -> Settings:
    """Give a new run shorter and more frequent evaluations, if they take its only instances."""
    if not (run.env.instances and takes_turns(run)):
        return run
    evaluation = run.evaluation
    if "evaluation.episodes" not in given:
        episodes = min(evaluation.episodes, max(EPISODES_IN_TURN, run.actors.environments))
        evaluation = replace(evaluation, episodes=episodes)
    if "evaluation.share" not in given:
        evaluation = replace(evaluation, share=max(evaluation.share, SHARE_IN_TURN))
    return replace(run, evaluation=evaluation)


def check_instances(run: Settings) -> None:
    """Refuse actors that would open more than `env.instances`."""
    needed = max(1, run.actors.count) * instances_per_actor(run)
    if run.env.instances and needed > run.env.instances:
        tasks = len(run.env.each())
        for_tasks = f", for each of {tasks} tasks," if tasks > 1 else ""
        raise InputError(
            f"env.instances is {run.env.instances:,}, but actors.count = {run.actors.count:,} and actors.environments "
            f"= {run.actors.environments:,}{for_tasks} would open {needed:,}"
        )


def check_can_open(path: Path, run: Settings) -> None:
    """Refuse to open the environment of the run in `path` with a mask for a secret, or past `env.instances`."""
    check_secrets(replace(run, trackers=()))
    if run.env.instances and RunFolder.open(path).live:
        raise InputError(
            f"{path} is live, and may hold all of its env.instances ({run.env.instances:,}). Stop it first, or play "
            "on another instance with `eval --set env.instances=0`"
        )


def announce(run: Settings) -> None:
    """Print what the run will do with an environment that may be a real rig. Call it before the launch's trial."""
    if not run.env.instances:
        return
    names = ", ".join(env.name for env in run.env.each())
    count = "1 instance" if run.env.instances == 1 else f"{run.env.instances:,} instances"
    steps = ["A trial resets it a few times, and takes up to 40 random actions."]
    if run.actors.count or run.actors.auto_max:
        opened = min(run.actors.most, most_actors(run)) * instances_per_actor(run)
        steps.append(f"Training plays on {opened:,}. It explores, and its first actions are random or nearly so.")
    if run.evaluation.episodes:
        steps.append(_evaluations(run))
    lines = [f"This run will keep at most {count} of {names} open:", *(f"  {step}" for step in steps)]
    print(*lines, sep="\n", flush=True)


def _evaluations(run: Settings) -> str:
    settings = run.evaluation
    when = f"every {settings.every:,} steps" if settings.every else f"for up to {settings.share:.0%} of the time"
    where = "Training pauses for them" if takes_turns(run) else "They have instances of their own"
    return (
        f"Evaluations play {settings.episodes:,} episodes, or as many again with sampled actions: before training, "
        f"{when}, and at the end. One that may be the best plays up to {settings.full_episodes:,} more. {where}."
    )
