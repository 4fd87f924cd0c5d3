"""Hosts made of namespaces, on a network that leads nowhere. Each has its own sshd, processes, home and /mnt/tmp."""

import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

from harness import ENVIRONMENT, wait_for

NAMES = ("alpha", "beta", "gamma")
GATEWAY = "192.0.2.1"
SSHD = "/usr/sbin/sshd"
BOOT = """
lab=$1; name=$2; address=$3
read -r _
hostname "$name"
ip link set lo up
ip address add "$address/24" dev eth0
ip link set eth0 up
ip route add default via 192.0.2.1
for file in passwd hosts resolv.conf; do mount --bind "$lab/$file" "/etc/$file"; done
for folder in /mnt /run /dev/shm; do mount -t tmpfs tmpfs "$folder"; done
mkdir /mnt/home /mnt/tmp /run/sshd
mount -t tmpfs tmpfs "$lab/launcher"
/usr/sbin/sshd -D -e -f "$lab/sshd_config" 2> "$lab/$name.log" &
wait
"""


def obstacle():
    """Return why this machine cannot build the lab, or None if it can."""
    if os.geteuid():
        return "sshd in namespaces needs root"
    if missing := [tool for tool in ("unshare", "nsenter", "ip", "ssh", "ssh-keygen", SSHD) if not shutil.which(tool)]:
        return f"{', '.join(missing)} is not installed"
    namespaces = ["--net", "--pid", "--mount", "--uts", "--fork", "--mount-proc"]
    trial = ["unshare", *namespaces, "ip", "link", "add", "type", "veth"]
    return "this machine allows no namespaces" if subprocess.run(trial).returncode else None


class Lab(ExitStack):
    """Several ssh hosts on a bridge. The gateway stands for the user's machine, and only it sees `launcher`."""

    def __init__(self, folder, names=NAMES):
        super().__init__()
        self.folder = folder
        self.launcher = folder / "launcher"
        self.hosts = {}  # by name, the process that holds each host's namespaces
        self.launcher.mkdir()
        self.ssh_options = ["-F", str(folder / "ssh_config")]
        addresses = {name: f"192.0.2.{number}" for number, name in enumerate((*names, "nowhere"), 11)}
        self.addresses = addresses
        for key in ("host_key", "user_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        files = {
            "passwd": "root:x:0:0::/mnt/home:/bin/bash\nsshd:x:100:65534::/run/sshd:/usr/sbin/nologin\n",
            "hosts": "127.0.0.1 localhost\n" + "".join(f"{address} {name}\n" for name, address in addresses.items()),
            "resolv.conf": "nameserver 198.51.100.1\noptions timeout:1 attempts:1\n",
            "known_hosts": f"* {(folder / 'host_key.pub').read_text()}",
            "sshd_config": f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\nStrictModes no\n"
            "UsePAM no\nPidFile none\nSetEnv TMPDIR=/mnt/tmp RAY_TMPDIR=/mnt/tmp PIP_NO_INDEX=1\n",
            "ssh_config": "".join(f"Host {name}\n HostName {address}\n" for name, address in addresses.items())
            + f"Host *\n IdentityFile {folder}/user_key\n IdentitiesOnly yes\n"
            + f" UserKnownHostsFile {folder}/known_hosts\n",
        }
        for name, text in files.items():
            (folder / name).write_text(text)
        self._gateway = self._hold("unshare", "--net", "cat")
        try:
            self._build(names, addresses)
        except BaseException:
            self.close()
            raise

    def _build(self, names, addresses):
        self.ip("link set lo up", "link add lab type bridge", f"address add {GATEWAY}/24 dev lab", "link set lab up")
        for name in names:
            spaces = ("--net", "--pid", "--mount", "--uts", "--kill-child", "--mount-proc")
            host = self._hold("unshare", *spaces, "bash", "-ec", BOOT, "-", self.folder, name, addresses[name])
            self.ip(f"link add {name} type veth peer name eth0 netns {host.pid}", f"link set {name} master lab up")
            host.stdin.write(b"\n")
            self.hosts[name] = host
        for name in names:
            wait_for(lambda name=name: self.ssh(name, "true").returncode == 0)

    def _hold(self, *arguments):
        """Start a process that lives as long as the lab, and wait until it has its own network namespace."""
        process = self.enter_context(subprocess.Popen(arguments, stdin=subprocess.PIPE, bufsize=0))
        self.callback(process.kill)
        wait_for(lambda: not Path(f"/proc/{process.pid}/ns/net").samefile("/proc/self/ns/net"))
        return process

    def run(self, *arguments, **options):
        """Run a command on the gateway."""
        command = ["nsenter", "--target", str(self._gateway.pid), "--net", *map(str, arguments)]
        environment = {name: value for name, value in ENVIRONMENT.items() if name != "PYTHONPATH"}
        options = {"env": environment, "cwd": self.launcher, "timeout": 400} | options
        return subprocess.run(command, capture_output=True, text=True, **options)

    def ip(self, *lines):
        self.run("ip", "-batch", "-", input="\n".join(lines), check=True)

    def ssh(self, name, command):
        return self.run("ssh", *self.ssh_options, name, command)

    def disk(self, name):
        """The root of a host's files, as seen from outside."""
        return Path(f"/proc/{self.hosts[name].pid}/root")

    def stray_packets(self):
        """Count the packets that hosts have sent to addresses outside the lab. The gateway drops them."""
        names, values = (line.split() for line in self.run("cat", "/proc/net/snmp").stdout.splitlines()[:2])
        return sum(int(values[names.index(counter)]) for counter in ("InAddrErrors", "ForwDatagrams"))
