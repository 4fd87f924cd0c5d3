"""Writes a sweep's summary.csv and best.toml."""

import csv
import io
import math
from collections.abc import Sequence
from typing import Any

from protocol.formats.files import write_atomically
from repertory._sweep.folder import SweepFile, SweepFolder
from repertory._sweep.outcome import Outcome, Stage, Verdict, as_text

FORMULA_STARTS = ("=", "+", "-", "@")  # a spreadsheet runs a cell that starts with one of these
STAGE_COLUMNS = ("seeds", "score", "score_low", "score_high")


def write_summary(folder: SweepFolder, stored: SweepFile, outcomes: Sequence[Outcome]) -> None:
    """Write summary.csv, with a row for each trial and a column for each varied setting."""
    table = io.StringIO()
    writer = csv.writer(table)
    head = ["trial", *stored.vary, "state", *STAGE_COLUMNS, "env_steps", "seconds", "error"]
    if stored.search:
        head += [f"confirmed_{name}" for name in STAGE_COLUMNS]
    writer.writerow(map(_cell, head))
    for one in outcomes:
        totals = [round(one.own.env_steps), round(one.seconds, 1), one.error]
        row = [one.number, *(one.values[key] for key in stored.vary), one.state, *_stage_cells(one.own), *totals]
        if stored.search:
            row += _stage_cells(one.confirmation) if one.confirmation else [""] * len(STAGE_COLUMNS)
        writer.writerow(map(_cell, row))
    text = table.getvalue()
    # Excel reads UTF-8 only after a byte order mark.
    write_atomically(folder.path / "summary.csv", text.encode("ascii" if text.isascii() else "utf-8-sig", "replace"))


def write_best(folder: SweepFolder, verdict: Verdict) -> None:
    """Write best.toml, or remove one that the results no longer bear out."""
    path = folder.path / "best.toml"
    if verdict.best is None:
        path.unlink(missing_ok=True)
        return
    number = verdict.best.number
    if verdict.doubt:
        heading = f"# Trial {number} is ahead, but its sweep has no clear winner: {verdict.doubt}.\n\n"
    else:
        heading = f"# Trial {number}, the best of its sweep.\n\n"
    write_atomically(path, heading.encode() + folder.config(number).read_bytes())


def _stage_cells(stage: Stage) -> list[float | str]:
    numbers = (stage.score.value, stage.score.low, stage.score.high) if stage.score else (math.nan,) * 3
    return [stage.finished, *("" if math.isnan(number) else float(f"{number:.8g}") for number in numbers)]


def _cell(value: Any) -> float | str:
    """A number as it is, and anything else as text that a spreadsheet will not take for a formula."""
    if type(value) in (int, float):
        return value  # type: ignore[no-any-return]
    text = as_text(value)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text
