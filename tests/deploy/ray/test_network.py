import ipaddress
import os
import re
import shutil
import subprocess

import pytest
from boards import TINY
from harness import COMMAND, ENVIRONMENT, flags

# With an address and a default route of its own, so that whatever looks for them finds them.
SETUP = """
ip link set lo up
ip link add inside type veth peer name nowhere
ip address add 192.0.2.2/24 dev inside
ip link set inside up
ip link set nowhere up
ip route add default via 192.0.2.1
"""


@pytest.mark.slow
def test_a_run_listens_and_connects_on_loopback_only_and_leaves_home_alone(tmp_path):
    """AlphaZero, because it also loads onnxruntime and OpenSpiel, and two learners for Gloo."""
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else []), "bash", "-ec"]
    able = all(map(shutil.which, ("unshare", "ip", "strace"))) and not subprocess.run([*unshare, SETUP]).returncode
    if not able and not os.environ.get("CI"):
        pytest.skip("this needs strace, ip and the right to make a network namespace")
    home, trace = tmp_path / "home", tmp_path / "trace"
    home.mkdir()
    environment = {name: value for name, value in ENVIRONMENT.items() if not name.startswith(("RAY_", "ORT_"))}
    strace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-o",
        trace,
        "-e",
        "trace=bind,connect,sendto,sendmsg,sendmmsg",
        "-s0",
    ]
    # Long enough for Ray's delayed reports, too.
    changes = {"learner.count": 2, "stop.updates": 600, "evaluation.episodes": 2}
    train = [*COMMAND, "train", "alphazero", "--out", tmp_path / "run", *flags(changes, TINY)]
    result = subprocess.run(
        [*unshare, f'{SETUP} exec "$@"', "-", *strace, *train],
        env=environment | {"HOME": str(home)},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")
    pattern = r'sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"'
    endpoints = {(ipaddress.ip_address(host), int(port)) for port, host in re.findall(pattern, trace.read_text())}
    assert len(endpoints) > 5
    outside = [(host, port) for host, port in endpoints if not (getattr(host, "ipv4_mapped", None) or host).is_loopback]
    assert outside == []
    assert 53 not in {port for _, port in endpoints}, "a resolver on loopback would ask on"
    assert list(home.iterdir()) == []
