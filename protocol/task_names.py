"""How a run of many tasks names each one's tables, layers and metrics."""

import re


def task_key(task: str) -> str:
    """An environment's id, fit to be part of a table's or a layer's name."""
    return re.sub(r"\W", "-", task, flags=re.ASCII)[-48:]


def table_of(task: str, table: str) -> str:
    return f"{table}-{task_key(task)}"


def of_task(task: str, name: str) -> str:
    """A name that belongs to one of several tasks."""
    return f"{task}|{name}"


def task_and_name(name: str) -> tuple[str, str]:
    task, _, own = name.rpartition("|")
    return task, own
