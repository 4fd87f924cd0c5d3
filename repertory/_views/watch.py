"""`repertory status --watch`: one live screen."""

import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from statistics import fmean

import numpy as np
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from protocol.formats.metrics import CHOSEN_SCORE
from protocol.formats.run_folder import ENDED, RunFolder, RunStatus
from protocol.messages import Report
from protocol.shards import whole_tables
from protocol.transport.packing import Array
from repertory._views.chart import short, thinned
from repertory._views.console import MAX_ACTOR_LINES, by_host, diagnosis, has_live_rates, headline
from repertory._views.history import History

BLOCKS = "▁▂▃▄▅▆▇█"
SPAN = 36  # width of a bar or a sparkline, in characters
OTHER_LINES = 16  # screen lines reserved for everything but the table of roles


def watch(folder: RunFolder) -> None:
    """Redraw the screen twice a second, until the run ends or Ctrl-C is pressed."""
    console = Console(markup=False, highlight=False, emoji=False)
    history = History(folder)
    with suppress(KeyboardInterrupt), Live(console=console, auto_refresh=False) as live:
        while True:
            status = folder.status()
            history.read_new_rows()
            live.update(screen(status, history, console.height), refresh=True)
            if status.state in ENDED:
                return
            time.sleep(0.5)


def sparkline(points: Array) -> str:
    """Draw the y column of [points, 3] as one line of block characters."""
    values = thinned(points, SPAN)[:, 1]
    if not np.ptp(values):
        return BLOCKS[0] * len(values)
    levels = np.interp(values, (values.min(), values.max()), (0, len(BLOCKS) - 1))
    return "".join(BLOCKS[round(level)] for level in levels.tolist())


def screen(status: RunStatus, history: History, height: int) -> RenderableType:
    """Lay out the screen for a terminal of `height` lines."""
    gauges = Table.grid(padding=(0, 2))
    for name, picture, remark in (*_progress(status), *_curves(history), *_replay(status)):
        gauges.add_row(Text(name, "bold"), picture, Text(remark))
    roles = _roles_table(status, max(3, height - OTHER_LINES)) if has_live_rates(status) else ""
    return Group(Text(headline(status), "bold"), "", gauges, "", roles, "", *map(Text, diagnosis(status)))


Gauge = tuple[str, RenderableType, str]  # a label, a bar or sparkline, and a remark


def _progress(status: RunStatus) -> Iterator[Gauge]:
    """Progress towards replay's minimum size before learning starts, and through the run's budget after that."""
    if status.state == "waiting":
        tables = whole_tables(status.replay).values()
        have = sum(min(table.inserted, table.min_size) for table in tables)
        need = sum(table.min_size for table in tables)
        yield "gate", ProgressBar(need, have, SPAN), f"{have:,} of {need:,} items"
    elif status.progress:
        left = timedelta(seconds=round(status.seconds * (1 / status.progress - 1)))
        remark = "" if status.state in ENDED else f", about {left} left"
        yield "progress", ProgressBar(1, status.progress, SPAN), f"{status.progress:.0%} of the budget{remark}"


def _curves(history: History) -> Iterator[Gauge]:
    """Sparklines of the return, the evaluation score and the losses, for up to eight tasks."""
    for task in history.tasks()[:8]:
        sources = {"return": ("learner", "mean_return")}  # each label's kind of row, and its key there
        if not task:
            scores = (name for name in ("self_play_score", CHOSEN_SCORE) if _has(history, task, name))
            plain = "elo" if _has(history, task, "elo_interval") else "mean_return"
            sources["evaluation"] = ("evaluation", next(scores, plain))
        max_losses = 1 if task else 3
        for name in history.losses(task)[:max_losses]:
            sources[name] = ("learner", name)
        for label, (kind, name) in sources.items():
            points = history.points(kind, task, "step", name)
            if len(points):
                yield f"{task} {label}".strip(), Text(sparkline(points), "cyan"), short(points[-1, 1])


def _has(history: History, task: str, name: str) -> bool:
    return len(history.points("evaluation", task, "step", name)) > 0


def _replay(status: RunStatus) -> Iterator[Gauge]:
    """Fill level and measured replay ratio, for up to eight tables."""
    for name, table in list(whole_tables(status.replay).items())[:8]:
        remark = f"{table.size / table.capacity:.0%} full"
        if table.inserts_per_second and has_live_rates(status):
            remark += f", {table.samples_per_second / table.inserts_per_second:.1f} samples per insert"
        yield f"replay {name}", ProgressBar(table.capacity, table.size, SPAN), remark


def _roles_table(status: RunStatus, max_rows: int) -> Table:
    """A row for each role, or with many actors, for those of each host. Those beyond `max_rows` share one row."""
    table = Table("role", "host", "per second", "waiting", "weight lag", "restarts", box=None, pad_edge=False)
    rows = [(report.name, [report]) for report in (*status.learners, *status.services)]
    if len(status.actors) > max(MAX_ACTOR_LINES, max_rows - len(rows)):
        rows += by_host(status.actors)
    else:
        rows += [(report.name, [report]) for report in status.actors]
    for name, reports in rows[:max_rows]:
        table.add_row(*map(Text, (name, *_cells(reports, status))))
    if rest := [report for _, reports in rows[max_rows:] for report in reports]:
        table.add_row(f"{len(rest)} more", "", f"{sum(report.rate for report in rest):,.0f} steps")
    if status.pending:
        table.caption = Text(f"{len(status.pending)} pending: {next(iter(status.pending.values()))}")
        table.caption_justify = "left"
    return table


def _cells(reports: list[Report], status: RunStatus) -> tuple[str, ...]:
    """The host of these roles, their total rate, mean waiting, largest weight lag and total restarts."""
    lags = [max(0, status.updates - report.updates) for report in reports if report.pid and report.role != "learner"]
    unit = "updates" if reports[0].role == "learner" else "steps"
    return (
        reports[0].host,
        f"{sum(report.rate for report in reports):,.0f} {unit}",
        f"{fmean(report.waiting for report in reports):.0%}",
        f"{max(lags):,} updates" if lags else "",
        str(sum(status.restarts.get(report.name, 0) for report in reports)),
    )
