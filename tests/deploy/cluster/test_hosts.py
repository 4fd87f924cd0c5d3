"""Hosts as sites set them up: with csh for a login shell, Debian's /etc/hosts, or nothing writable at home."""

import os
import shutil
import subprocess
import sys

import pytest
from harness import ENVIRONMENT, ROOT
from lab import Lab, obstacle

from deploy.cluster.bundle import PACKAGES
from deploy.cluster.commands import Cluster, Job
from deploy.cluster.remote import Remote
from deploy.cluster.spec import ClusterSpec, Host
from repertory import InputError

# Slurm's commands, for nodes that are all this machine. Each node resolves its own name as Debian does.
SLURM = {
    "scontrol": 'if [ "$2" = hostnames ]; then echo "$3" | tr , "\\n"; else echo "  NodeAddr=${3%-alias} Port=1"; fi',
    "getent": """
        if [ "$2" = "${NODE:-node1}" ]; then echo "127.0.1.1 STREAM $2"
        elif [ "$2" = "${2#node}" ] || [ -n "${NO_DNS:-}" ]; then exit 2
        else echo "192.0.2.${2#node} STREAM $2"; echo "192.0.2.${2#node} DGRAM"; fi""",
    "srun": 'while [ "$1" != "${1#--}" ]; do export NODE="${1#--nodelist=}"; shift; done; exec "$@"',
    "scancel": ": > ended",
    "repertory": """
        echo "$*" >> calls
        echo "$RAY_AUTH_TOKEN$RAY_AUTH_TOKEN_PATH" >> tokens
        if [ "$1" = cluster ]; then echo "Ray is up"; until [ -e ended ]; do sleep 0.05; done; fi""",
}
IDLE = {"leads": False, "orphaned": False}
KERNELS = """
import importlib, sys
import numba
for name in sys.argv[1:]:
    importlib.import_module(name)
from replay_server import sum_tree
print(sum_tree.__file__, numba.config.CACHE_DIR)
"""


@pytest.mark.slow
def test_a_host_whose_login_shell_is_tcsh_runs_the_agent_and_the_commands_that_up_prints(tmp_path, monkeypatch):
    if reason := obstacle() or (not shutil.which("tcsh") and "tcsh is not installed"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with Lab(tmp_path) as lab:
        (tmp_path / "passwd").write_text((tmp_path / "passwd").read_text().replace("/bin/bash", shutil.which("tcsh")))
        assert lab.ssh("alpha", "echo $shell").stdout.strip().endswith("tcsh")
        inside = ["nsenter", "--target", str(lab._gateway.pid), "--net"]
        monkeypatch.setattr("deploy.cluster.remote.SSH", [*inside, "ssh"])
        spec = ClusterSpec(hosts=["alpha"], python=sys.executable, ssh_options=tuple(lab.ssh_options))
        host = Remote(spec, Host(ssh="alpha"))
        assert host.call("survey")["ssh"][2] == "192.0.2.11"
        with pytest.raises(InputError, match="it has no '/no/python'"):
            Remote(spec, Host(ssh="alpha", python="/no/python")).call("survey")
        awkward = "it's a $(run)!here"
        for shell in ("sh", "tcsh"):
            assert lab.run(shell, "-c", host.typed("/bin/echo", awkward)).stdout == f"{awkward}\n"


def slurm_job(folder, nodes, **variables):
    for name, script in SLURM.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    job = {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": nodes, **variables}
    arguments = [ROOT / "deploy/slurm.sh", "preset"]
    return subprocess.run(arguments, cwd=folder, env=job, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize(
    ("nodes", "head", "others"),
    [
        ("node1,node2", "192.0.2.1", ["192.0.2.2"]),
        ("node1-alias,node2-alias", "192.0.2.1", ["192.0.2.2"]),
        ("node1", "127.0.0.1", []),
    ],
)
def test_a_slurm_job_takes_the_heads_address_as_the_other_nodes_see_it(tmp_path, nodes, head, others):
    assert slurm_job(tmp_path, nodes).returncode == 0
    calls = (tmp_path / "calls").read_text().splitlines()
    assert f"train preset --address {head}:16000" in calls
    joined = [call for call in calls if "--join-as" in call]
    assert joined == [f"cluster node {head}:16000 --join-as {other}" for other in others]
    (token,) = set((tmp_path / "tokens").read_text().split())
    assert len(bytes.fromhex(token)) == 32, "each node has the token itself, and needs no shared file"


def test_a_slurm_job_whose_head_has_only_a_loopback_address_says_so(tmp_path):
    result = slurm_job(tmp_path, "node1,node2", NO_DNS="1")
    assert result.returncode == 2 and "node1 has no IPv4 address that other nodes can reach" in result.stderr
    assert not (tmp_path / "calls").exists()


@pytest.mark.parametrize("taken", [False, True], ids=["its own folder", "a folder open to others"])
@pytest.mark.slow
def test_every_kernel_is_defined_where_numba_can_write_none_of_its_caches(tmp_path, taken):
    """A file stands where each cache folder would, which also stops root."""
    code, temporary, modules = tmp_path / "code", tmp_path / "tmp", []
    for package in PACKAGES:
        shutil.copytree(ROOT / package, code / package, ignore=shutil.ignore_patterns("__pycache__"))
    for source in sorted(code.rglob("*.py")):
        (source.parent / "__pycache__").touch()
        if "njit" in source.read_text():
            modules.append(".".join(source.relative_to(code).with_suffix("").parts))
    (tmp_path / "home").touch()
    temporary.mkdir()
    usual = temporary / f"repertory-numba-{os.getuid()}"
    if taken:
        usual.mkdir()
        usual.chmod(0o777)
        modules = ["replay_server.sum_tree"]
    environment = {name: value for name, value in ENVIRONMENT.items() if not name.startswith(("NUMBA", "XDG"))}
    environment |= {"HOME": str(tmp_path / "home"), "TMPDIR": str(temporary)}
    printed = subprocess.check_output([sys.executable, "-c", KERNELS, *modules], cwd=code, env=environment, text=True)
    source, cache = printed.split()
    assert source.startswith(str(code)) and cache.startswith(str(temporary))
    assert (cache == str(usual)) != taken


def test_a_slurm_job_trusts_its_network_only_if_told_to(tmp_path):
    assert slurm_job(tmp_path, "node1,node2", TRUSTED_NETWORK="1").returncode == 0
    assert "cluster node 192.0.2.1:16000 --no-actors --trusted-network" in (tmp_path / "calls").read_text()
    for name in ("calls", "ended"):
        (tmp_path / name).unlink()
    assert slurm_job(tmp_path, "node1,node2").returncode == 0
    assert "--trusted-network" not in (tmp_path / "calls").read_text()


@pytest.mark.parametrize("trusted", [False, True])
def test_a_cluster_file_invites_learners_to_other_hosts_only_on_a_trusted_network(tmp_path, monkeypatch, trusted):
    flags = {}

    def call(remote, method, **arguments):
        if method == "start":
            flags[remote.name] = arguments["flags"]
            return []
        return {"python": "3.11", "node": None, "token": None, "runs": [], "command": "repertory"} | IDLE

    monkeypatch.setattr(Remote, "call", call)
    hosts = [Host(ssh="a", address="192.0.2.11"), Host(ssh="b", address="192.0.2.12", learners=True)]
    lines = Cluster(ClusterSpec(hosts=hosts, trusted_network=trusted), tmp_path / "cluster.toml").up(None)
    if trusted:
        list(lines)
        assert "--trusted-network" in flags["a"] and "--learners" in flags["b"]
    else:
        with pytest.raises(InputError, match=r"b has learners = true.*trusted_network = true"):
            list(lines)
        assert not flags


@pytest.mark.parametrize(
    ("mirrored", "orphaned"), [(True, True), (True, False), (False, True)], ids=["lost", "still heard", "no mirror"]
)
def test_the_next_host_replaces_a_head_only_if_that_is_lost_and_has_a_mirror(tmp_path, monkeypatch, mirrored, orphaned):
    calls = []

    def call(remote, method, **arguments):
        if remote.name == "a":
            raise InputError("a: ssh cannot reach it")
        if method != "survey":
            calls.append((remote.name, method, arguments.get("head")))
            return []
        node = {"head": "192.0.2.11:16000", "address": remote.host.address}
        survey = {"python": "3.11", "node": node, "token": "old", "runs": [], "command": "repertory"}
        return survey | IDLE | {"orphaned": orphaned}

    monkeypatch.setattr(Remote, "call", call)
    monkeypatch.setattr(Cluster, "_advice", lambda *_: [])
    hosts = [Host(ssh=name, address=f"192.0.2.{number}") for number, name in enumerate("abc", 11)]
    lines = Cluster(ClusterSpec(hosts=hosts), tmp_path / "cluster.toml").up(Job("ppo", None, "run", [], mirrored))
    if mirrored and orphaned:
        assert "b is the head, in place of a" in list(lines)
        assert set(calls[:2]) == {("b", "stop_node", None), ("c", "stop_node", None)}
        new = "192.0.2.12:16000"
        assert calls[4:] == [("b", "start", new), ("c", "start", new), ("b", "train", None)]
    else:
        with pytest.raises(InputError, match="a: ssh cannot reach it"):
            list(lines)
        assert not calls
