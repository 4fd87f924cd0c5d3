"""A Ray cluster on the lab's hosts, started with `repertory cluster node`. The first host is the head."""

import json
import shlex
from collections import Counter
from pathlib import Path

from harness import COMMAND, ROOT, wait_for
from lab import Lab

from deploy.cluster.agent import READY

VARIABLES = ["RAY_AUTH_MODE=token", f"RAY_AUTH_TOKEN={'a' * 64}", f"PYTHONPATH={ROOT / 'benchmarks'}"]


class RayLab(Lab):
    """Its one run is in the folder `run`, in the head's home, which no other host can see."""

    def home(self, name):
        return Path(f"/proc/{self.hosts[name].pid}/root/mnt/home")

    @property
    def head(self):
        return next(iter(self.hosts))

    def _line(self, *arguments):
        return shlex.join(["env", *VARIABLES, *COMMAND, *map(str, arguments)])

    def start_node(self, name, *flags):
        joining = () if name == self.head else ("--join-as", self.addresses[name])
        line = self._line("cluster", "node", f"{self.addresses[self.head]}:16000", *joining, *flags)
        self.ssh(name, f": > node.log; {line} > node.log 2>&1 &")
        wait_for(lambda: READY in (self.home(name) / "node.log").read_text(), 240)

    def repertory(self, *arguments):
        """Run the command on the head, and return what it printed."""
        result = self.ssh(self.head, self._line(*arguments))
        assert result.returncode == 0, result.stderr
        return result.stdout

    def status(self):
        status = json.loads((self.home(self.head) / "run/status.json").read_text())
        assert status["state"] != "failed", status["reason"]
        return status

    def status_when(self, condition, seconds=240):
        return wait_for(lambda: condition(status := self.status()) and status, seconds)


def working(reports):
    """Count the roles that are at work on each host."""
    return Counter(report["host"] for report in reports if report["rate"])
