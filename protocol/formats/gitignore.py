"""The .gitignore that keeps a folder's keys out of a commit."""

from collections.abc import Iterable
from pathlib import Path

from protocol.formats.files import write_atomically

FILE_NAME = ".gitignore"
# The logs hold whatever a user's own code has printed.
ALWAYS = ("keys.json", "connection.json", "control.json", ".*.partial", "logs/", "wandb/")


def keep_out_of_git(folder: Path, more: Iterable[str] = ()) -> None:
    """Have git ignore the files with keys in `folder`, and `more`. Lines that the user has added stay."""
    path = folder / FILE_NAME
    lines = path.read_text(errors="replace").splitlines() if path.exists() else []
    if missing := [name for name in (*ALWAYS, *more) if name not in lines]:
        write_atomically(path, "".join(f"{line}\n" for line in lines + missing).encode(), durable=False)
