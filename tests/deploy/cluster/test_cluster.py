"""The real launch script, on hosts that share neither disk nor processes."""

import json
import os
import shlex
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
import tomli_w
from harness import ENVIRONMENT, ROOT, alive, command, flags, wait_for
from lab import NAMES, Lab, obstacle

from repertory._api.run import Run

LAUNCH = ROOT / "deploy/launch.sh"
AWKWARD = "it's a $(touch pwned) folder; é"
MINE = """
import gymnasium
gymnasium.register("Pole-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=500)
print("mine is imported", flush=True)
"""
WITNESS = """
import pathlib, sys, types, runs
with runs.witnessed(types.SimpleNamespace(path=pathlib.Path(sys.argv[1]))):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def lab(tmp_path):
    if reason := obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with Lab(tmp_path) as lab:
        yield lab


def write_cluster(lab, *hosts):
    spec = {"hosts": hosts, "python": sys.executable, "folder": AWKWARD, "modules": ["mine.py"], "patience": 45}
    (lab.launcher / "cluster.toml").write_text(tomli_w.dumps(spec | {"ssh_options": lab.ssh_options}))


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_three_hosts_learn_scale_survive_a_cut_link_and_a_lost_host_and_go_down(lab):
    (lab.launcher / "mine.py").write_text(MINE)
    (lab.launcher / "run.toml").write_text(
        'preset = "dqn-cartpole"\nstop = { score = inf, steps = 0 }\nreplay.capacity = 2e6'
    )
    write_cluster(lab, "alpha", "beta", "nowhere", {"ssh": "gamma", "python": "/no/python"})
    slow = ("--set=replay.samples_per_insert=16", "--set=learner.learning_rate=5e-4", "--set=evaluation.share=0.05")
    slow += ("--set=learner.compile=false",)  # these hosts have a compiler, whose cache would stay in their homes
    first = lab.run(LAUNCH, "cluster.toml", "run.toml", "--env", "mine:Pole-v0", "--actors", 1, *slow)
    assert first.returncode == 2 and "beta: started at 192.0.2.12" in first.stdout, first.stdout + first.stderr
    assert "nowhere: ssh cannot reach it" in first.stderr and "gamma: it has no '/no/python'" in first.stderr
    advice = {name: text.strip() for name, _, text in (line.partition(":") for line in first.stdout.splitlines())}
    run = advice["Run"].removesuffix(" on alpha")

    def typed(name, *more):
        """The printed command, as the user would paste it."""
        *ssh, remote = shlex.split(advice[name])
        result = lab.run(*ssh, " ".join([remote.removesuffix(" N").removesuffix(" --follow"), *more]))
        assert result.returncode == 0, result.stderr
        return result.stdout

    def status_when(condition):
        def check():
            time.sleep(0.7)
            status = json.loads(lab.ssh("alpha", f"cat {shlex.quote(run)}/status.json").stdout)
            print(status["state"], status["score"], status["pending"], hosts(status), status["restarts"])
            assert status["state"] != "failed", status["reason"]
            return status if condition(status) else None

        return wait_for(check, 200)

    def hosts(status):
        return Counter(actor["host"] for actor in status["actors"] if actor["rate"] and not actor["outside"])

    status_when(lambda status: hosts(status) == {"beta": 1})
    write_cluster(lab, *NAMES)
    second = lab.run(LAUNCH, "cluster.toml", "run.toml")
    assert second.returncode == 0, second.stderr
    assert "beta: already up" in second.stdout and "gamma: started" in second.stdout and "no other" in second.stdout
    typed("Scale", "0")
    status_when(lambda status: not status["actors"])
    typed("Scale", "2")
    status = status_when(lambda status: hosts(status) == {"beta": 1, "gamma": 1})
    assert {role["host"] for role in (*status["learners"], *status["replay"])} == {"alpha"}
    status_when(lambda status: (status["score"] or 0) >= 200)  # random play scores 22
    assert "mine is imported" in typed("Watch", "--role", "actor-1")
    token = lab.ssh("alpha", f"cat {shlex.quote(AWKWARD)}/installed/token").stdout
    assert len(token) == 64 and not any(token in lab.ssh(name, "cat /proc/*/cmdline").stdout for name in NAMES)

    typed("Scale", "6")
    assert set(hosts(status_when(lambda status: hosts(status).total() == 6))) == {"beta", "gamma"}
    typed("Scale", "1")
    (lost,) = hosts(status_when(lambda status: hosts(status).total() == 1))
    (spared,) = {"beta", "gamma"} - {lost}

    # Its only actor is cut off, so the learner waits and this test leaves the processor to the others.
    (lab.launcher / "connection.json").write_text(lab.ssh("alpha", f"cat {shlex.quote(run)}/connection.json").stdout)
    beside_it = ["nsenter", "--target", str(lab.hosts[lost].pid), "--net", sys.executable, "-c", WITNESS, lab.launcher]
    with subprocess.Popen(beside_it, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=ENVIRONMENT) as witness:
        assert witness.stdout.readline()
        lab.ip(f"link set {lost} down")
        time.sleep(30)  # longer than a link waits before it reconnects, and shorter than the cluster's patience
        before = status_when(lambda status: not status["actors"])
        lab.ip(f"link set {lost} up")
        status = status_when(lambda status: hosts(status) and status["env_steps"] > before["env_steps"] + 2000)
    assert (hosts(status), status["restarts"], witness.returncode) == ({lost: 1}, {}, 0)
    lab.hosts[lost].kill()
    before = status_when(lambda status: hosts(status) == {spared: 1})
    status = status_when(lambda status: status["updates"] > before["updates"] + 100)
    assert {name: count for name, count in status["restarts"].items() if "relay" not in name} == {"actor-0": 1}
    report = lab.run("repertory", "cluster", "status", "cluster.toml")
    assert f"{spared}: up at 192.0.2." in report.stdout and f"{lost}: ssh cannot reach it" in report.stderr

    lab.ssh(spared, "(exec -a raylet sleep 600) > /dev/null 2>&1 &")  # somebody else's
    down = lab.run("repertory", "cluster", "down", "cluster.toml")
    assert f"Stopped {run}" in down.stdout and f"{lost}: ssh cannot reach it" in down.stderr
    assert json.loads(lab.ssh("alpha", f"cat {shlex.quote(run)}/status.json").stdout)["state"] == "stopped"
    on_the_head = {AWKWARD, "runs", ".local", "state"}  # the last two hold the record of what was launched
    for name, processes, home in (("alpha", set(), on_the_head), (spared, {"sleep"}, set())):
        init = psutil.Process(lab.hosts[name].pid).children()[0]
        wait_for(
            lambda init=init, processes=processes: names(init.children(recursive=True)) == {"sshd", *processes}, 20
        )
        assert lab.ssh(name, "ls -A /mnt/tmp /dev/shm | grep -v :").stdout.strip() == ""
        assert set(lab.ssh(name, r"find . -mindepth 1 -maxdepth 2 -printf '%f\n'").stdout.splitlines()) == home
    assert lab.stray_packets() == 0
    lab.ssh(spared, "echo > /dev/udp/198.51.100.1/9")
    assert lab.stray_packets() == 1


def names(processes):
    return {psutil.Process.as_dict(process, ["name"])["name"] for process in alive(processes)}


@pytest.mark.slow
def test_the_local_cluster_needs_no_ssh_and_down_spares_another_cluster(tmp_path):
    homes = [tmp_path / name for name in ("ours", "theirs")]
    ours, theirs = ({"env": ENVIRONMENT | {"HOME": str(home), "PIP_NO_INDEX": "1"}, "cwd": tmp_path} for home in homes)
    (tmp_path / "theirs.toml").write_text('hosts = ["localhost"]\nport = 18000')
    try:
        assert "Train:" in command("cluster", "up", "theirs.toml", **theirs).stdout
        arguments = [LAUNCH, ROOT / "deploy/local.toml", "dqn-cartpole", *flags({"evaluation.episodes": 0})]
        launched = subprocess.run(arguments, capture_output=True, text=True, **ours)
        assert launched.returncode == 0, launched.stderr
        run = Run(tmp_path / "runs/dqn-cartpole-1")
        status = wait_for(lambda: (status := run.status())["updates"] > 50 and status["actors"] and status, 240)
        roles = [psutil.Process(status[role][0]["pid"]) for role in ("actors", "learners", "replay")]
        node = psutil.Process(json.loads((homes[0] / "repertory-cluster/installed/node.json").read_text())["pid"])
        descendants = node.children(recursive=True)
        sockets = [one for process in alive(descendants) for one in process.net_connections() if one.status == "LISTEN"]
        assert {one.laddr.ip.removeprefix("::ffff:") for one in sockets} == {"127.0.0.1"}

        stranger = command("train", "dqn-cartpole", "--address", "127.0.0.1:16000", "--out", "other", **ours)
        assert stranger.returncode == 2 and "cannot join the Ray cluster" in stranger.stderr, "it has no token"

        psutil.Process(status["pid"]).kill()  # on a cluster, Ray lives on
        wait_for(lambda: not alive(roles), 30)
        assert command("cluster", "down", ROOT / "deploy/local.toml", **ours).stdout == "localhost: taken down\n"
        assert not alive([node, *descendants]) and not list(homes[0].glob("repertory*"))
        assert "localhost: up" in command("cluster", "status", "theirs.toml", **theirs).stdout
        socket.create_connection(("127.0.0.1", 18000)).close()
    finally:
        command("cluster", "down", ROOT / "deploy/local.toml", **ours)
        command("cluster", "down", "theirs.toml", **theirs)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('hosts = ["-oProxyCommand=touch pwned"]', "is not HOST or USER@HOST"),
        ('hosts = ["a;b"]', "is not HOST or USER@HOST"),
        ('hosts = ["localhost", { ssh = "localhost" }]', "listed twice"),
        ('host = ["localhost"]', "Did you mean 'hosts'"),
        ('hosts = [{ ssh = "localhost", actor = true }]', "unknown field `actor`"),
        ('hosts = ["localhost"]\nmodules = ["gone.py"]', "gone.py does not exist"),
        ('hosts = ["localhost"]\nextras = ["minitar"]', "Did you mean 'minatar'"),
        ('hosts = ["localhost"]\npython = "./old"', "localhost: old is Python 3.8, and Repertory needs 3.11"),
    ],
)
def test_a_bad_cluster_file_is_refused_before_anything_is_installed(text, message, tmp_path):
    (tmp_path / "cluster.toml").write_text(text)
    old = "import sys; sys.version_info, sys.executable = (3, 8, 0), 'old'; exec(sys.argv[2])"
    (tmp_path / "old").write_text(f"#!{sys.executable}\n{old}")
    (tmp_path / "old").chmod(0o755)
    result = command("cluster", "up", "cluster.toml", cwd=tmp_path, env=ENVIRONMENT | {"HOME": str(tmp_path)})
    assert result.returncode == 2 and message in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cluster.toml", "old"]


@pytest.mark.slow
def test_an_address_at_which_no_head_answers_is_refused_at_once(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{min(unused.getsockname()[1], 64_000)}"
        result = command("train", "dqn-cartpole", "--address", address, "--out", tmp_path / "run", timeout=30)
    assert result.returncode == 2 and f"no Ray head answers at {address}" in result.stderr
    assert not Path(tmp_path, "run").exists()
