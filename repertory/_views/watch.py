"""`repertory status --watch`: one live screen."""

import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta

import numpy as np
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from protocol.formats.run_folder import ENDED, RunFolder, RunStatus
from protocol.messages import TableStatus
from protocol.transport.packing import Array
from repertory._views.chart import short, thinned
from repertory._views.console import has_live_rates, headline, verdict
from repertory._views.history import History

BLOCKS = "▁▂▃▄▅▆▇█"
SPAN = 36  # characters of a bar or a sparkline
OTHER_LINES = 16  # of the screen, beside the actors'


def watch(folder: RunFolder) -> None:
    """Until the run ends, or Ctrl-C."""
    console, history = Console(markup=False, highlight=False, emoji=False), History(folder)
    with suppress(KeyboardInterrupt), Live(console=console, auto_refresh=False) as live:
        while True:
            status = folder.status()
            history.read_on()
            live.update(screen(status, history, console.height), refresh=True)
            if status.state in ENDED:
                return
            time.sleep(0.5)


def sparkline(points: Array) -> str:
    values = thinned(points, SPAN)[:, 1]
    levels = np.interp(values, (values.min(), values.max()), (0, len(BLOCKS) - 1)) if np.ptp(values) else 0 * values
    return "".join(BLOCKS[round(level)] for level in levels.tolist())


def screen(status: RunStatus, history: History, height: int) -> RenderableType:
    gauges = Table.grid(padding=(0, 2))
    for name, picture, remark in (*_progress(status), *_curves(history), *_replay(status)):
        gauges.add_row(Text(name, "bold"), picture, Text(remark))
    actors = _actors(status, max(3, height - OTHER_LINES)) if has_live_rates(status) else ""
    return Group(Text(headline(status), "bold"), "", gauges, "", actors, "", *map(Text, verdict(status)))


Gauge = tuple[str, RenderableType, str]


def _tables(status: RunStatus) -> dict[str, TableStatus]:
    return {name: table for server in status.replay for name, table in server.tables.items()}


def _progress(status: RunStatus) -> Iterator[Gauge]:
    if status.state == "waiting":
        have, need = map(
            sum, zip(*((min(t.inserted, t.min_size), t.min_size) for t in _tables(status).values()), strict=True)
        )
        yield "gate", ProgressBar(need, have, SPAN), f"{have:,} of {need:,} items"
    elif status.progress:
        left = timedelta(seconds=round(status.seconds * (1 / status.progress - 1)))
        remark = "" if status.state in ENDED else f", about {left} left"
        yield "progress", ProgressBar(1, status.progress, SPAN), f"{status.progress:.0%} of the budget{remark}"


def _curves(history: History) -> Iterator[Gauge]:
    for task in history.tasks()[:8]:
        losses = {name: ("learner", name) for name in history.losses(task)[: 1 if task else 3]}
        rated = "elo" if len(history.points("evaluation", task, "step", "elo_interval")) else "mean_return"
        sources = {"return": ("learner", "mean_return")} | ({} if task else {"evaluation": ("evaluation", rated)})
        for label, (kind, name) in (sources | losses).items():
            if len(points := history.points(kind, task, "step", name)):
                yield f"{task} {label}".strip(), Text(sparkline(points), "cyan"), short(points[-1, 1])


def _replay(status: RunStatus) -> Iterator[Gauge]:
    for name, table in list(_tables(status).items())[:8]:
        ratio = (
            f", {table.samples_per_second / table.inserts_per_second:.1f} samples per insert"
            if table.inserts_per_second and has_live_rates(status)
            else ""
        )
        yield (
            f"replay {name}",
            ProgressBar(table.capacity, table.size, SPAN),
            f"{table.size / table.capacity:.0%} full{ratio}",
        )


def _actors(status: RunStatus, most: int) -> Table:
    table = Table("role", "host", "per second", "waiting", "weight lag", "restarts", box=None, pad_edge=False)
    roles = [*status.learners, *status.services, *status.actors]
    for report in roles[:most]:
        lag = f"{max(0, status.updates - report.updates):,} updates" if report.pid and report.role != "learner" else ""
        rate = f"{report.rate:,.0f} {'updates' if report.role == 'learner' else 'steps'}"
        cells = (report.name, report.host, rate, f"{report.waiting:.0%}", lag, str(status.restarts.get(report.name, 0)))
        table.add_row(*map(Text, cells))
    if rest := roles[most:]:
        table.add_row(f"{len(rest)} more", "", f"{sum(report.rate for report in rest):,.0f} steps")
    if status.pending:
        table.caption, table.caption_justify = (
            Text(f"{len(status.pending)} pending: {next(iter(status.pending.values()))}"),
            "left",
        )
    return table
