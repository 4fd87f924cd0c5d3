"""A folder for numba's compiled kernels. Numba refuses to define a cached kernel if it can write none of its own."""

import os
import sys
import tempfile
from pathlib import Path

# In a read-only container, /dev/shm may be the only one that can be written.
TEMPORARY_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")


def provide_numba_cache(package_file: str) -> None:
    """Point NUMBA_CACHE_DIR at a temporary folder, if numba can write none of its usual ones.

    Each package that has kernels calls this from its `__init__.py`, with that file's path.
    """
    if "NUMBA_CACHE_DIR" in os.environ and _writable(Path(os.environ["NUMBA_CACHE_DIR"])):
        return
    user_cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))  # noqa: PTH111 - Path's may raise
    if _writable(Path(user_cache, "numba")):
        return
    if all(_writable(source.parent / "__pycache__") for source in Path(package_file).parent.rglob("__init__.py")):
        return
    for parent in filter(None, (os.environ.get("TMPDIR"), *TEMPORARY_FOLDERS)):
        try:
            os.environ["NUMBA_CACHE_DIR"] = str(_private_folder(Path(parent).absolute()))
        except OSError:
            continue
        if numba := sys.modules.get("numba"):
            numba.config.reload_config()
        return


def _writable(folder: Path) -> bool:
    """Whether this folder can be written, or else made."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    return os.access(existing, os.W_OK | os.X_OK) and existing.is_dir()


def _private_folder(parent: Path) -> Path:
    """A folder in `parent` that only this user can write, since numba unpickles what it finds there.

    It is the same folder each time, unless somebody else owns or can access that one.
    """
    folder = parent / f"repertory-numba-{os.getuid()}"
    if not os.path.lexists(folder):
        folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid == os.getuid() and not found.st_mode & 0o077 and _writable(folder):
        return folder
    return Path(tempfile.mkdtemp(prefix="repertory-numba-", dir=parent))
