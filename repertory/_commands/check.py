"""`repertory check`: tries out a config with a tiny serial run, in seconds and in a temporary folder."""

import io
import math
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from actors.games.rules_check import check_rules
from deploy.placement import Placement
from repertory._commands.eval import evaluate
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings
from repertory._launch.launch import check_runnable, prepare_new

# The size of the trial run.
UPDATES = 4
ENVIRONMENTS = 4
MOVES = 20


def rehearse(source: str, changes: Mapping[str, Any]) -> Iterator[str]:
    """Check the environments, settings and networks, then train and evaluate briefly.

    Yields a line of text for each stage that passes, and raises at the first that fails.
    """
    experiment = build_experiment(read_settings(source, changes))
    run = experiment.run
    for task in experiment.tasks:
        actions = f"{task.actions} continuous actions" if task.continuous else f"{task.actions} actions"
        yield f"{task.name}: observations of {task.frame.dtype} {list(task.frame.shape)}, {actions}"
        if task.game:
            yield check_rules(task.game, run.env.max_moves)
    yield from check_runnable(experiment, Path())
    for name, network in experiment.networks().items():
        yield f"{name}: {sum(parameter.numel() for parameter in network.parameters()):,} parameters"
    if any(task.outside for task in experiment.tasks):
        return  # only outside actors can play it, so there is no trial run
    smaller = {
        "env.max_moves": min(run.env.max_moves, MOVES),
        "actors.count": 1,
        "actors.environments": min(run.actors.environments, ENVIRONMENTS),
        "replay.min_size": min(run.replay.min_size, MOVES),
        "replay.samples_per_insert": 0,
        "evaluation": {"episodes": 0, "max_steps": MOVES},
        "stop": {"minutes": 0, "steps": 0, "updates": UPDATES, "score": math.inf},
    }
    with tempfile.TemporaryDirectory() as folder:
        launch = prepare_new(source, {**changes, **smaller}, folder, time.time())
        with redirect_stdout(io.StringIO()):
            launch.supervise(Placement(serial=True))
        status = launch.folder.status()
        if status.state != "finished":
            raise KeyboardInterrupt  # a failure would have raised, so the user stopped the trial
        yield f"Played {status.env_steps:,} steps into replay, took {status.updates} updates and saved"
        evaluate(Path(folder), "latest", episodes=2, seed=0)
        yield "Loaded the checkpoint and played with it"
