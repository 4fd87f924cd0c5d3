"""The real launch script, on hosts that share neither disk nor processes."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import tomli_w
from harness import ENVIRONMENT, ROOT, alive, command, flags, wait_for
from lab import NAMES, Lab, obstacle

from protocol.formats.metrics import decode_metrics
from repertory._api.run import Run
from repertory._mirror.mirror import Mirror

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


def write_run(lab, updates):
    stop = f"stop = {{ score = inf, steps = 0, updates = {updates} }}"
    (lab.launcher / "run.toml").write_text(f'preset = "dqn-cartpole"\n{stop}\nreplay.capacity = 2e6')


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_three_hosts_learn_scale_survive_a_cut_link_a_lost_host_and_a_lost_head_and_go_down(lab):
    (lab.launcher / "mine.py").write_text(MINE)
    write_run(lab, updates=0)
    write_cluster(lab, "alpha", "beta", "nowhere", {"ssh": "gamma", "python": "/no/python"})
    mirror = lab.folder / "mirror"  # the one folder that outlives a host
    line = [LAUNCH, "cluster.toml", "run.toml", "--env", "mine:Pole-v0", "--actors", 1, "--mirror", mirror]
    line += ["--set=replay.samples_per_insert=16", "--set=learner.learning_rate=5e-4", "--set=evaluation.share=0.05"]
    line += ["--set=learner.compile=false"]  # these hosts have a compiler, whose cache would stay in their homes

    def launch(code=0):
        """Returns what the line printed, and the commands among that by name."""
        result = lab.run(*line)
        assert result.returncode == code, result.stdout + result.stderr
        lines = (printed.partition(":") for printed in result.stdout.splitlines())
        return result.stdout + result.stderr, {name: text.strip() for name, _, text in lines}

    printed, advice = launch(code=2)
    assert "beta: started at 192.0.2.12" in printed
    assert "nowhere: ssh cannot reach it" in printed and "gamma: it has no '/no/python'" in printed
    run, _, head = advice["Run"].rpartition(" on ")

    def typed(name, *more):
        """The printed command, as the user would paste it."""
        *ssh, remote = shlex.split(advice[name])
        result = lab.run(*ssh, " ".join([remote.removesuffix(" N").removesuffix(" --follow"), *more]))
        assert result.returncode == 0, result.stderr
        return result.stdout

    def read(name):
        return (lab.disk(head) / run.lstrip("/") / name).read_text()

    def status_when(condition):
        def check():
            time.sleep(0.3)
            status = json.loads(read("status.json"))
            assert status["state"] != "failed", status["reason"]
            return status if condition(status) else None

        status = wait_for(check, 200)
        print(time.strftime("%X"), status["state"], status["score"], hosts(status), status["restarts"])
        return status

    def hosts(status):
        return Counter(actor["host"] for actor in status["actors"] if actor["rate"] and not actor["outside"])

    write_cluster(lab, *NAMES)
    printed, _ = launch()
    assert "beta: already up" in printed and "gamma: started" in printed and "no other" in printed
    status_when(lambda status: hosts(status).total() == 1)
    typed("Scale", "0")
    status_when(lambda status: not status["actors"])
    typed("Scale", "2")
    status = status_when(lambda status: hosts(status) == {"beta": 1, "gamma": 1})
    assert {role["host"] for role in (*status["learners"], *status["replay"])} == {"alpha"}
    (lost_actor,) = (f"actor-{actor['slot']}" for actor in status["actors"] if actor["host"] == "beta")
    assert "mine is imported" in typed("Watch", "--role", "actor-1")
    token = lab.ssh("alpha", f"cat {shlex.quote(AWKWARD)}/installed/token").stdout
    assert len(token) == 64 and not any(token in lab.ssh(name, "cat /proc/*/cmdline").stdout for name in NAMES)

    # One host is lost while the other is cut off, so the learner waits and leaves the processor to other tests.
    (lab.launcher / "connection.json").write_text(read("connection.json"))
    beside_it = ["nsenter", "--target", str(lab.hosts["gamma"].pid), "--net", sys.executable, "-c", WITNESS]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*beside_it, lab.launcher], env=ENVIRONMENT, **pipes) as witness:
        assert witness.stdout.readline()
        lab.hosts["beta"].kill()
        lab.ip("link set gamma down")
        time.sleep(30)  # longer than a link waits before it reconnects, and shorter than the cluster's patience
        before = status_when(lambda status: not status["actors"])
        lab.ip("link set gamma up")
        status_when(lambda status: hosts(status) and status["env_steps"] > before["env_steps"] + 2000)
    assert witness.returncode == 0
    status = status_when(lambda status: hosts(status) == {"gamma": 2})
    assert {name: count for name, count in status["restarts"].items() if "relay" not in name} == {lost_actor: 1}
    status_when(lambda now: now["updates"] > status["updates"] + 100)
    wait_for(lambda: any(row.get("mean_return", 0) >= 200 for row in rows(read("metrics.jsonl"), "evaluation")), 200)

    # The head goes with its disk. The budget is set only now, so that no machine is fast enough to spend it earlier.
    last = json.loads(read("status.json"))
    learned = rows(read("metrics.jsonl"), "learner")
    lab.hosts["alpha"].kill()
    write_run(lab, updates=last["updates"] + 100)
    printed, advice = launch()
    assert "gamma is the head, in place of alpha" in printed and "beta: ssh cannot reach it" in printed
    assert advice["Run"] == f"{run} on gamma"
    head = "gamma"
    status = status_when(lambda status: status["state"] == "finished")
    assert status["updates"] == last["updates"] + 100
    restored = int(re.search(r"Restored update ([\d,]+)", read("learner.log"))[1].replace(",", ""))
    lost_seconds = last["seconds"] - max(row["seconds"] for row in learned if row["step"] <= restored)
    print(f"Lost {last['updates'] - restored:,} updates, and at most {lost_seconds:.0f} s")
    assert restored and lost_seconds < 60
    wait_for(lambda: Mirror(mirror).newest().closed)

    write_run(lab, updates=10**9)
    assert "gamma: already up" in launch()[0]
    lab.ssh("gamma", "(exec -a raylet sleep 600) > /dev/null 2>&1 &")  # somebody else's
    with ThreadPoolExecutor() as pool:  # each waits for the lost hosts
        report = pool.submit(lab.run, "repertory", "cluster", "status", "cluster.toml")
        down = lab.run("repertory", "cluster", "down", "cluster.toml")
    assert "gamma: up at 192.0.2.13" in report.result().stdout and "alpha: ssh cannot" in report.result().stderr
    assert f"Stopped {run}" in down.stdout and "beta: ssh cannot reach it" in down.stderr
    assert json.loads(read("status.json"))["state"] == "stopped"
    init = psutil.Process(lab.hosts["gamma"].pid).children()[0]
    wait_for(lambda: names(init.children(recursive=True)) == {"sshd", "sleep"}, 20)
    assert lab.ssh("gamma", "ls -A /mnt/tmp /dev/shm | grep -v :").stdout.strip() == ""
    home = lab.ssh("gamma", r"find . -mindepth 1 -maxdepth 2 -printf '%f\n'").stdout.splitlines()
    assert set(home) == {AWKWARD, "runs", ".local", "state"}  # the last two hold the record of what was launched
    assert lab.stray_packets() == 0


def rows(metrics, kind):
    return [row for row in decode_metrics(metrics.splitlines()) if row["kind"] == kind]


@pytest.mark.slow
def test_the_lab_counts_a_packet_that_would_leave_it(lab):
    lab.ssh("alpha", "ip address add 198.51.100.1/32 dev lo")  # the lab's own, but beyond the gateway for the others
    lab.ssh("beta", "echo > /dev/udp/198.51.100.1/9")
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
