"""`repertory.train` and `repertory.load`. Each imports torch only when it is called."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from protocol.errors import InputError, exit_as_error
from repertory._api.run import Run

if TYPE_CHECKING:
    from repertory._api.agent import Agent, BoardAgent

StrPath = str | os.PathLike[str]


@exit_as_error()
def train(
    config: StrPath,
    *,
    out: StrPath | None = None,
    env: str | Sequence[str] | None = None,
    actors: int | None = None,
    seed: int | None = None,
    minutes: float | None = None,
    settings: Mapping[str, Any] | None = None,
    init_from: StrPath | None = None,
    serial: bool = False,
    detach: bool = False,
    address: str | None = None,
    bind: str | None = None,
) -> Run:
    """Train a preset or a TOML file. Returns once the run has ended, or at once with `detach`.

    `settings` overrides settings by dotted key, as in {"learner.batch_size": 64}. The other arguments are the flags of
    `repertory train`, which docs/commands.md describes.
    """
    began = time.time()
    from deploy.placement import Placement
    from repertory._launch.launch import prepare_new

    placement = Placement(serial, address, bind).checked()
    changes = {**(settings or {}), **flag_changes(env, actors, seed, minutes, init_from)}
    launch = prepare_new(os.fspath(config), changes, None if out is None else Path(out), began, placement)
    run = Run(launch.folder.path)
    if serial and not detach:
        launch.supervise(placement)
        return run
    # Use a child process: Ray changes environment variables and signal handlers, and the caller may use Ray too.
    process = launch.spawn(placement, detach)
    if not detach:
        try:
            process.wait()
        except KeyboardInterrupt:
            run.stop()
            process.wait()
            raise
        run.wait()
    return run


def flag_changes(
    env: str | Sequence[str] | None,
    actors: int | None,
    seed: int | None,
    minutes: float | None,
    init_from: StrPath | None,
) -> dict[str, Any]:
    """Translate the shorthand arguments of `train` to dotted settings, leaving out those that are None."""
    check_minutes(minutes)
    start = None if init_from is None else os.fspath(init_from)
    flags = {
        "env.id": env,
        "actors.count": actors,
        "seed": seed,
        "stop.minutes": minutes,
        "learner.init_from": start,
    }
    return {key: value for key, value in flags.items() if value is not None}


def check_minutes(minutes: float | None) -> None:
    if minutes is not None and not minutes > 0:
        raise InputError(f"minutes must be above 0, not {minutes}")


def load(
    run: StrPath, checkpoint: str | int = "latest", *, simulations: int | None = None, task: str | None = None
) -> "Agent | BoardAgent":
    """Load a run's trained policy as an agent. `checkpoint` is "latest", "best", or N for checkpoints/step-N.

    `simulations` is the number of search simulations per move; 0 uses the network without search.
    `task` is the id of one environment of a multi-task run.
    """
    from repertory._api.agent import Agent, BoardAgent, open_policy

    algorithm, policy, _ = open_policy(Path(run), checkpoint, simulations, task)
    return BoardAgent(algorithm.task.game, policy) if algorithm.task.game else Agent(algorithm, policy)
