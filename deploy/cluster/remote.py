"""Calls the agent on one host. Names, paths and keys travel on its standard input, so no shell or `ps` sees them."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from deploy.cluster.spec import LOCALHOST, ClusterSpec, Host
from protocol.errors import InputError

SSH = ["ssh", "-o", "BatchMode=yes", "-o", "ConnectTimeout=10", "-o", "ServerAliveInterval=15"]
# Exit codes: ssh's own, and sh's for a command that is missing or cannot be run.
SSH_FAILED = 255
NOT_FOUND = (126, 127)
MARK = "repertory-answer:"  # precedes the answer, since a login script may print too
# The only Python on the command line: it reads the request, and runs BOOT from it. It is one line, since csh takes no
# line break inside quotes. It drops the current folder from the import path, where a file could hide a standard module.
LOADER = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import json; request = json.load(sys.stdin); exec(request['boot'])"
)
# Python is started through sh, whose exit codes tell a missing interpreter from a failed one. csh gives 1 for both.
THROUGH_SH = ["/bin/sh", "-c", 'exec "$0" "$@"']
# Runs the agent and prints its answer. Any Python can parse this, so one that is too old gets a clear error.
BOOT = f"""
agent = {{}}
if sys.version_info < (3, 11):
    found = (sys.executable,) + sys.version_info[:2]
    answer = {{"error": "%s is Python %d.%d, and Repertory needs 3.11 or newer" % found}}
else:
    exec(request["agent"], agent)
    answer = agent["answer"](request)
print("\\n{MARK}" + json.dumps(answer))
"""


def shell_line(arguments: Sequence[str]) -> str:
    """Quote a command for sh and for csh, which expands an exclamation mark even inside single quotes."""
    return shlex.join(arguments).replace("!", "'\\!'")


class Remote:
    """One host of a cluster, reached over ssh, or directly if it is `localhost`."""

    def __init__(self, spec: ClusterSpec, host: Host) -> None:
        self.host = host
        self.name = host.ssh
        self.local = host.ssh == LOCALHOST
        self._spec = spec
        self._python = host.python or spec.python or (sys.executable if self.local else "python3")

    def call(self, method: str, **arguments: Any) -> Any:
        """Call a method of `HostAgent` on the host, and return its result. Any failure is an InputError."""
        agent = Path(__file__).with_name("agent.py").read_text(encoding="utf-8")
        request = {"boot": BOOT, "agent": agent, "folder": self._spec.folder, "method": method, "arguments": arguments}
        try:
            result = subprocess.run(self._command(), input=json.dumps(request).encode(), capture_output=True)
        except OSError as error:
            raise InputError(f"{self.name}: cannot run {error.filename}: {error.strerror}") from None
        _, marked, printed = result.stdout.decode(errors="replace").rpartition(MARK)
        if not marked:
            if result.returncode == SSH_FAILED:
                cause = "ssh cannot reach it"
            elif result.returncode in NOT_FOUND:
                cause = f"it has no {self._python!r}"
            else:
                cause = f"{self._python} failed"
            raise InputError(f"{self.name}: {cause}: {result.stderr.decode(errors='replace').strip()[-2000:]}")
        answer = json.loads(printed.partition("\n")[0])
        if "error" in answer:
            raise InputError(f"{self.name}: {answer['error']}")
        return answer["result"]

    def _command(self) -> list[str]:
        boot = ["-c", LOADER]
        if self.local:
            return [os.path.expanduser(self._python), *boot]  # noqa: PTH111 - a Path would drop a leading ./
        # Quoting keeps the shell from expanding ~, but ssh starts in the home folder.
        python = self._python.replace("~/", "./", 1) if self._python.startswith("~/") else self._python
        return [*SSH, *self._spec.ssh_options, "--", self.name, shell_line([*THROUGH_SH, python, *boot])]

    def typed(self, *arguments: str) -> str:
        """Return the line that the user would type on the launching machine to run `arguments` on this host."""
        command = shell_line(arguments)
        return command if self.local else shell_line(["ssh", *self._spec.ssh_options, self.name, command])
