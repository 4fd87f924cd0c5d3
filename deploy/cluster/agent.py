"""The part of `repertory cluster` that runs on a host. It is sent there as text, and needs only the standard library.

A request names a method of `HostAgent` and its arguments. The answer holds that method's result, or an error.
"""

import base64
import contextlib
import fcntl
import importlib.util
import itertools
import json
import os
import shlex
import shutil
import signal
import site
import socket
import subprocess
import sys
import time
import venv
from pathlib import Path
from typing import Any

FORMAT = 1
START_SECONDS = 180
STOP_SECONDS = 30
CONNECT_SECONDS = 5
# How the lines begin that `repertory cluster node` prints, and that `HostAgent.start` looks for.
READY = "Ray is up"
WARNING = "Warning: "


class RefusedError(Exception):
    """A request that cannot be carried out. The user sees its message."""


class HostAgent:
    """Manages one host's installation and Ray node.

    Everything that `up` makes is in `folder`/installed, which `down` removes. Runs are in `folder`/runs, and stay.
    """

    def __init__(self, folder: str) -> None:
        self._folder = Path.home() / Path(folder).expanduser()
        self._root = self._folder / "installed"
        self._command = self._root / "repertory"
        self._token = self._root / "token"

    def _read(self, name: str) -> dict[str, Any]:
        """Read one of the JSON records: installation, node or runs. One that is missing reads as empty."""
        path = self._root / f"{name}.json"
        record: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {"format": FORMAT}
        if record["format"] != FORMAT:
            raise RefusedError(f"{path} has format {record['format']}, and this release reads format {FORMAT}")
        return record

    def _write(self, name: str, **values: Any) -> None:
        _write_atomically(self._root / f"{name}.json", json.dumps({"format": FORMAT, **values}).encode())

    def _node(self) -> dict[str, Any] | None:
        """Return the record of this host's Ray node, or None if it is not running."""
        node = self._read("node")
        if "pid" not in node or not node["started"]:
            return None
        # The process id may have been reused, by a process that then has another start time.
        return node if _start_time(node["pid"]) == node["started"] else None

    def survey(self) -> dict[str, Any]:
        """Describe the host: its Python, the ends of this ssh connection, its Ray node and its live runs."""
        node = self._node()
        leads = bool(node and "--join-as" not in node.get("flags", ()))
        return {
            "python": f"{sys.version_info[0]}.{sys.version_info[1]}",
            "ssh": os.environ.get("SSH_CONNECTION", "").split(),
            "node": node,
            "leads": leads,
            "orphaned": bool(node and not leads and not _answers(node["head"])),
            "token": self._token.read_text() if node else None,
            "runs": [run for run in self._read("runs").get("paths", []) if _is_locked(Path(run) / "lock")],
            "command": str(self._command),
        }

    def install(
        self, version: str, code: dict[str, str], modules: dict[str, str], requirements: list[str], pip: list[str]
    ) -> None:
        """Install a bundle (see bundle.py), with `pip` as more arguments for pip. Steps already done are skipped."""
        installed = self._read("installation")
        python = self._root / "venv/bin/python"
        if self._node() and installed["version"] != version:
            raise RefusedError("it runs another version of Repertory. Take the cluster down first")
        if not (self._root / "installation.json").exists():
            if self._root.exists():
                raise RefusedError(f"{self._root} exists, and is not Repertory's. Choose another `folder`")
            self._root.mkdir(mode=0o700, parents=True)
            self._write("installation")
        if installed.get("version") != version:
            self._make_environment(python)
            _unpack(code, self._root / "code")
        _unpack(modules, self._root / "modules")
        if installed.get("pip") != [*requirements, *pip] or installed.get("version") != version:
            _run([str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *requirements, *pip])
        self._write("installation", version=version, pip=[*requirements, *pip])

    def _make_environment(self, python: Path) -> None:
        """Make the venv and the `repertory` command.

        The venv also sees the interpreter's own packages, so that a torch built for this host's GPU is the one used.
        """
        shutil.rmtree(self._root / "code", ignore_errors=True)
        if importlib.util.find_spec("pip") is None and importlib.util.find_spec("ensurepip") is None:
            raise RefusedError(f"{sys.executable} has no pip. On Debian, install python3-venv")
        venv.create(self._root / "venv", clear=True, symlinks=True, with_pip=importlib.util.find_spec("pip") is None)
        paths = [self._root / "code", site.getusersitepackages(), *site.getsitepackages(), self._root / "modules"]
        site_packages = next((self._root / "venv").glob("lib/*/site-packages"))
        (site_packages / "repertory.pth").write_text("".join(f"{path}\n" for path in paths))
        variables = f"RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH={shlex.quote(str(self._token))}"
        script = f'#!/bin/sh\nunset RAY_AUTH_TOKEN\n{variables} exec {shlex.quote(str(python))} -P -m repertory "$@"\n'
        _write_atomically(self._command, script.encode(), 0o700)

    def start(self, token: str, head: str, address: str, flags: list[str]) -> list[str]:
        """Start this host's Ray node, and wait until it is up. Returns the warnings that it printed."""
        _write_atomically(self._token, token.encode(), 0o600)
        log = self._root / "node.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [self._command, "cluster", "node", head, *flags],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self._root,
                start_new_session=True,
            )
        self._write("node", pid=process.pid, started=_start_time(process.pid), head=head, address=address, flags=flags)
        deadline = time.monotonic() + START_SECONDS
        while READY not in (printed := log.read_text(errors="replace")):
            if time.monotonic() > deadline:
                process.kill()
            if process.poll() is not None:
                raise RefusedError(f"Ray did not start: {log.read_text(errors='replace')[-2000:] or printed}".strip())
            time.sleep(0.1)
        return [line for line in printed.splitlines() if line.startswith(WARNING)]

    def train(self, config: str, text: str | None, out: str | None, flags: list[str], folder: str | None) -> Any:
        """Start a detached run on the cluster, and return its folder.

        `config` names a preset, or a file on the launching machine, whose content is then `text`.
        """
        where = Path(folder or self._folder)
        if out:
            run = where / Path(out).expanduser()
        else:
            numbered = (where / "runs" / f"{Path(config).stem}-{number}" for number in itertools.count(1))
            run = next(path for path in numbered if not path.exists())
        if text is not None:
            config = str(_write_atomically(self._root / "configs" / Path(config).name, text.encode()))
        address = self._read("node")["head"]
        arguments = [str(self._command), "train", *flags, "--detach", "--address", address, "--out", str(run), config]
        self._write("runs", paths=list(dict.fromkeys([*self._read("runs").get("paths", []), str(run)])))
        _run(arguments, where)
        return str(run)

    def stop_runs(self) -> list[str]:
        """Stop the live runs that `train` started, and return their folders."""
        runs: list[str] = self.survey()["runs"]
        for run in runs:
            _run([str(self._command), "stop", run])
        return runs

    def stop_node(self) -> bool:
        """Stop the Ray node. Returns whether one was running."""
        if node := self._node():
            os.kill(node["pid"], signal.SIGTERM)
            deadline = time.monotonic() + STOP_SECONDS
            while self._node():
                if time.monotonic() > deadline:
                    os.kill(node["pid"], signal.SIGKILL)  # its reaper then ends Ray's processes
                time.sleep(0.1)
        return node is not None

    def remove(self) -> bool:
        """Stop the Ray node and delete the installation. Returns whether a node was running."""
        was_up = self.stop_node()
        if (self._root / "installation.json").exists():
            shutil.rmtree(self._root)
            with contextlib.suppress(OSError):  # the folder stays if it holds runs
                self._folder.rmdir()
        return was_up


def _answers(address: str) -> bool:
    """Whether anything listens at HOST:PORT."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), CONNECT_SECONDS).close()
    except OSError:
        return False
    return True


def _start_time(pid: int) -> str | None:
    """Return the machine's boot id and the process's start time, as one string. None if the process has ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    if state == "Z":
        return None
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return boot_id + fields[18]


def _is_locked(path: Path) -> bool:
    """Whether a process holds the lock on `path`, as a live run's supervisor does."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _write_atomically(path: Path, data: bytes, mode: int = 0o644) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(data)
    return partial.replace(path)


def _unpack(files: dict[str, str], folder: Path) -> None:
    for name, data in files.items():
        _write_atomically(folder / name, base64.b64decode(data))


def _run(arguments: list[str], folder: Path | None = None) -> None:
    result = subprocess.run(arguments, stdin=subprocess.DEVNULL, capture_output=True, text=True, cwd=folder)
    if result.returncode:
        raise RefusedError(result.stderr.strip().removeprefix("error: ")[-4000:])


def answer(request: dict[str, Any]) -> dict[str, Any]:
    """Carry out one request of `Remote.call`."""
    try:
        method = getattr(HostAgent(request["folder"]), request["method"])
        return {"result": method(**request["arguments"])}
    except (RefusedError, OSError) as error:
        return {"error": str(error)}
