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
SSH_FAILED, NOT_FOUND = 255, (126, 127)
MARK = "repertory-answer:"  # a login script may print too
# All that the login shell sees. It is one line, since csh takes no line break inside quotes. The current folder leaves
# the import path, so that no file of the user's hides a standard module.
LOADER = (
    "import sys; sys.path[:] = filter(None, sys.path); import json; order = json.load(sys.stdin); exec(order['boot'])"
)
# Through sh, whose exit codes tell a missing interpreter from one that failed. csh gives 1 for both.
THROUGH_SH = ["/bin/sh", "-c", 'exec "$0" "$@"']
# Any Python can parse this, so that one that is too old is named as such.
BOOT = f"""
agent = {{}}
if sys.version_info < (3, 11):
    found = (sys.executable,) + sys.version_info[:2]
    answer = {{"error": "%s is Python %d.%d, and Repertory needs 3.11 or newer" % found}}
else:
    exec(order["agent"], agent)
    answer = agent["answer"](order)
print("\\n{MARK}" + json.dumps(answer))
"""


def shell_line(arguments: Sequence[str]) -> str:
    """Quoted for sh and for csh, which expands an exclamation mark even inside single quotes."""
    return shlex.join(arguments).replace("!", "'\\!'")


class Remote:
    def __init__(self, spec: ClusterSpec, host: Host) -> None:
        self.host, self.name, self.local = host, host.ssh, host.ssh == LOCALHOST
        self._spec = spec
        self._python = host.python or spec.python or (sys.executable if self.local else "python3")

    def call(self, method: str, **arguments: Any) -> Any:
        agent = Path(__file__).with_name("agent.py").read_text(encoding="utf-8")
        order = {"boot": BOOT, "agent": agent, "folder": self._spec.folder, "method": method, "arguments": arguments}
        try:
            result = subprocess.run(self._command(), input=json.dumps(order).encode(), capture_output=True)
        except OSError as error:
            raise InputError(f"{self.name}: cannot run {error.filename}: {error.strerror}") from None
        _, marked, printed = result.stdout.decode(errors="replace").rpartition(MARK)
        if not marked:
            causes = {SSH_FAILED: "ssh cannot reach it", **dict.fromkeys(NOT_FOUND, f"it has no {self._python!r}")}
            cause = causes.get(result.returncode, f"{self._python} failed")
            raise InputError(f"{self.name}: {cause}: {result.stderr.decode(errors='replace').strip()[-2000:]}")
        answer = json.loads(printed.partition("\n")[0])
        if "error" in answer:
            raise InputError(f"{self.name}: {answer['error']}")
        return answer["result"]

    def _command(self) -> list[str]:
        boot = ["-c", LOADER]
        if self.local:
            return [os.path.expanduser(self._python), *boot]  # noqa: PTH111 - a Path would drop a leading ./
        python = self._python.replace("~/", "./", 1) if self._python.startswith("~/") else self._python
        return [*SSH, *self._spec.ssh_options, "--", self.name, shell_line([*THROUGH_SH, python, *boot])]

    def typed(self, *arguments: str) -> str:
        """A command on this host, as the user would type it here."""
        command = shell_line(arguments)
        return command if self.local else shell_line(["ssh", *self._spec.ssh_options, self.name, command])
