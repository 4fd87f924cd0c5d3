"""How a run of several tasks or policies names the tables, columns, layers and metrics of each."""

import re


def task_key(task: str) -> str:
    """An environment's id, shortened and cleared of punctuation for use in a table's, layer's or file's name."""
    return re.sub(r"\W", "-", task, flags=re.ASCII)[-48:]


def table_of(task: str, table: str) -> str:
    """The name of a task's own copy of a table."""
    return f"{table}-{task_key(task)}"


def column_of(field: str, policy: str) -> str:
    """The name of a policy's own copy of a column, in the queue that several policies share."""
    return f"{field}/{policy}"


def of_task(task: str, name: str) -> str:
    """Prefix a name with the task that it belongs to, as `TASK|NAME`."""
    return f"{task}|{name}"


def task_and_name(name: str) -> tuple[str, str]:
    """The inverse of `of_task`. The task is empty for a name with no prefix."""
    task, _, plain_name = name.rpartition("|")
    return task, plain_name
