"""provenance.json: the command, the code and the machine of each launch of a run."""

import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import psutil
from msgspec import Struct

from protocol.errors import DamagedFileError
from protocol.formats.files import read_json, write_json
from protocol.formats.run_folder import RunFolder
from protocol.secrets import redacted_command

FORMAT = 1
# The packages whose versions can change a result. Those that are not installed are left out.
PACKAGES = (
    *("repertory", "torch", "numpy", "gymnasium", "ray", "numba", "onnxruntime"),
    *("open-spiel", "pettingzoo", "ale-py", "minatar", "mujoco", "box2d"),
)


class Git(Struct):
    commit: str
    clean: bool  # no tracked file differs from the commit


class Hardware(Struct):
    system: str
    cpu: str
    cores: int
    memory_bytes: int
    gpus: list[str]


class LaunchRecord(Struct):
    """What made one launch of a run: its start, or one resume."""

    started: str  # ISO 8601, in UTC
    command: list[str]
    versions: dict[str, str]
    git: Git | None  # of the current folder. None outside a repository
    hardware: Hardware

    @property
    def commit(self) -> str:
        """The commit in short, as `git describe --dirty` marks it. Empty outside a repository."""
        if not self.git:
            return ""
        return self.git.commit[:8] + ("" if self.git.clean else "-dirty")


class Provenance(Struct):
    format: int
    launches: list[LaunchRecord]


def read_provenance(folder: RunFolder) -> list[LaunchRecord]:
    """The run's launches, oldest first. Empty if the file is missing or damaged: nothing that trains depends on it."""
    try:
        return read_json(folder.path / "provenance.json", Provenance, FORMAT).launches
    except DamagedFileError:
        return []


def record_provenance(folder: RunFolder) -> None:
    """Add this process's launch to the run's provenance.json."""
    started = datetime.now(UTC).isoformat(timespec="seconds")
    launch = LaunchRecord(started, _command(), _versions(), _git(), _hardware())
    write_json(folder.path / "provenance.json", Provenance(FORMAT, [*read_provenance(folder), launch]))


def _command() -> list[str]:
    """This process's command line, with `***` for whatever is named like a secret, and for a URL's login."""
    program, *arguments = (os.fsencode(word).decode(errors="replace") for word in sys.argv)
    path = Path(program)
    return redacted_command([path.parent.name if path.name == "__main__.py" else path.name, *arguments])


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _git() -> Git | None:
    # Untracked files do not count, or the first run's own folder would make every later run unclean.
    lines = _output("git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no")
    commits = [line.split()[-1] for line in lines if re.fullmatch(r"# branch\.oid [0-9a-f]+", line)]
    return Git(commits[0], clean=all(line.startswith("#") for line in lines)) if commits else None


def _hardware() -> Hardware:
    cpu_info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.*)", cpu_info.read_text(), re.MULTILINE) if cpu_info.exists() else None
    return Hardware(
        system=f"{platform.system()} {platform.release()}",
        cpu=model[1] if model else platform.machine(),
        cores=os.cpu_count() or 1,
        memory_bytes=psutil.virtual_memory().total,
        gpus=_output("nvidia-smi", "--query-gpu=name", "--format=csv,noheader"),  # torch would initialise CUDA
    )


def _output(*command: str) -> list[str]:
    """The lines that a program prints. Empty if it is missing, fails or hangs."""
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return result.stdout.decode(errors="replace").splitlines()
