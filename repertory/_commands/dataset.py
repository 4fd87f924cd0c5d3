"""The `repertory dataset` commands."""

from typing import Annotated

import typer
from typer import Argument, Option

from repertory._commands.options import RunPath, Trust

app = typer.Typer(help="Record data sets in Minari's format.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def record(
    run: RunPath,
    dataset_id: Annotated[str, Argument(metavar="DATASET_ID", help="A new id, such as cartpole/expert-v0.")],
    episodes: Annotated[int, Option(metavar="N", min=1, max=10**6, help="Number of episodes to play.")] = 100,
    seed: Annotated[
        int, Option(metavar="S", min=0, max=2**30, help="Seed of the first episode. The others count up from it.")
    ] = 0,
    checkpoint: Annotated[
        str, Option(metavar="WHICH", help="The checkpoint to use: latest, best, or N for checkpoints/step-N.")
    ] = "latest",
    sample: Annotated[
        bool | None, Option("--sample/--greedy", help="How to choose actions. By default, as `eval` does.")
    ] = None,
    task: Annotated[str | None, Option(metavar="ID", help="The task to play in a multi-task run.")] = None,
    env: Annotated[
        list[str] | None,
        Option("--env", metavar="ENV", help="Where to import the run's own environment from, as module:Name."),
    ] = None,
    trust: Trust = False,
) -> None:
    """Play seeded episodes with a checkpoint, and store them as a data set."""
    from repertory._commands.record_dataset import record
    from repertory._launch.own_environments import environments_of, giving
    from repertory._launch.trust import trusting

    with trusting(trust, env), giving(environments_of(run, env or None)):
        print(record(run, dataset_id, episodes, seed, checkpoint, sample, task))
