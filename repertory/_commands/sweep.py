"""The `repertory sweep` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from deploy.placement import Placement
from repertory._api.functions import flag_changes
from repertory._commands.options import Config, Trust
from repertory._launch.config import parse_changes


def sweep(
    out: Annotated[Path, Option(metavar="DIR", help="The sweep's folder. The same command carries a sweep on.")],
    config: Config = None,
    env: Annotated[list[str] | None, Option("--env", metavar="ENV", help="The environment, as for train.")] = None,
    seeds: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Number of seeds for each setting. By default 3, or as many as the sweep has."),
    ] = None,
    vary: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=LIST",
            help="A setting's values as a TOML list, such as 'algorithm.gamma=[0.9, 0.99]'. Repeatable.",
        ),
    ] = None,
    trials: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="Search N settings, stop poor ones early, and confirm the leaders on new seeds. "
            "A list of two numbers is then a range.",
        ),
    ] = None,
    changes: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting in all runs. Repeatable.")
    ] = None,
    actors: Annotated[int | None, Option(metavar="N", help="Number of actor processes in each run.")] = None,
    minutes: Annotated[float | None, Option(metavar="M", help="End each run after this much wall time.")] = None,
    jobs: Annotated[int | None, Option(metavar="N", min=1, help="Runs at once. By default, as many as fit.")] = None,
    serial: Annotated[bool, Option("--serial", help="Give each run one process, without Ray.")] = False,
    address: Annotated[str | None, Option(metavar="RAY", help="HOST:PORT of a Ray cluster to run on.")] = None,
    trust: Trust = False,
) -> None:
    """Train several seeds, a grid of settings, or a search over ranges, and compare them."""
    from repertory._launch.trust import trusting
    from repertory._report.page import write_report
    from repertory._sweep.plan import Plan
    from repertory._sweep.runner import run_sweep
    from repertory._sweep.space import parse_vary

    placement = Placement(serial, address).checked()
    settings = parse_changes(changes or []) | flag_changes(env=env, actors=actors, minutes=minutes)
    plan = Plan(config, settings, parse_vary(vary or []), seeds, trials)
    with trusting(trust):
        run_sweep(plan, out.expanduser(), placement, jobs, write_report)
