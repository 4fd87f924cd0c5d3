"""The `repertory` command as a process: what it imports, its errors and exit codes, and its output."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
from harness import ENVIRONMENT, ROOT, command, flags, train_small

import repertory
from protocol.transport.access import free_address


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_small(tmp_path_factory.mktemp("run")).path


def imported(*arguments):
    """The names of the modules that the command imports."""
    result = command(*arguments, env=ENVIRONMENT | {"PYTHONPROFILEIMPORTTIME": "1"})
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize(
    "arguments", ["--help", "train --help", "status RUN", "scale RUN 2", "logs RUN", "stop RUN", "presets"]
)
def test_light_commands_import_neither_torch_nor_ray(run, arguments):
    modules = imported(*(run if word == "RUN" else word for word in arguments.split()))
    assert "repertory.cli" in modules
    assert not modules & {"torch", "ray"}


@pytest.mark.slow
def test_eval_imports_no_ray(run):
    assert imported("eval", run, "--episodes", 1) & {"torch", "ray"} == {"torch"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        pytest.param("train dqn-cartpol", "Did you mean 'dqn-cartpole'", marks=pytest.mark.slow),
        pytest.param("train dqn-cartpole --env Pendulum-v1", "only Discrete", marks=pytest.mark.slow),
        ("status nowhere", "not a run folder"),
        ("scale RUN 3", "is not running"),
        ("logs RUN --role lerner", "Did you mean 'learner'"),
        ("serve none.toml --dir d", "No such file"),
    ],
)
def test_a_users_mistake_is_one_line_and_exit_code_2(run, tmp_path, arguments, cause):
    result = command(*(run if word == "RUN" else word for word in arguments.split()), cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, line[:7]) == (2, "error: ")
    assert cause in line
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar_and_a_pipe_gets_plain_lines(spawn, tmp_path):
    arguments = ["train", "dqn-cartpole", "--serial", *flags({"stop.updates": 300}), "--out"]
    ours, theirs = pty.openpty()
    training = spawn(*arguments, tmp_path / "a", stdout=theirs, env=ENVIRONMENT | {"TERM": "xterm"})
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while data := os.read(ours, 4096):
            shown += data
    assert training.wait() == 0
    assert "━" in shown.decode()
    assert "Run finished" in shown.decode()
    assert command(*arguments, tmp_path / "b").stdout == (tmp_path / "b/learner.log").read_text()


@pytest.mark.slow
def test_serve_binds_where_it_is_told_and_refuses_what_is_no_address(spawn, tmp_path):
    (tmp_path / "t.toml").write_text("[tables.t]\ncapacity = 5")
    arguments = ["serve", tmp_path / "t.toml", "--dir", tmp_path / "d", "--bind"]
    assert "--bind takes HOST:PORT" in command(*arguments, "5555").stderr
    address = free_address(tmp_path)
    server = spawn(*arguments, address.replace("tcp://127.0.0.1", "localhost"), stdout=subprocess.PIPE)
    assert address in server.stdout.readline().decode()
    with repertory.connect(tmp_path / "d/connection.json") as replay:
        assert replay.status()["pid"] == server.pid


@pytest.mark.slow
def test_a_wheel_holds_all_that_training_needs(tmp_path):
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
    ]
    subprocess.run([*pip, "--target", tmp_path / "site", ROOT], check=True)
    script = "import repertory.cli as cli; print(cli.__file__); cli.main()"
    result = subprocess.run(
        [sys.executable, "-c", script, "train", "dqn-cartpole", "--serial", *flags({"stop.updates": 5})],
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.stdout.startswith(str(tmp_path / "site"))
    assert "Run finished" in result.stdout


def test_a_log_prints_in_an_ascii_locale(tmp_path):
    (tmp_path / "config.toml").touch()
    (tmp_path / "learner.log").write_text("9.0 ± 1.0\n", encoding="utf-8")
    ascii_only = ENVIRONMENT | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert command("logs", tmp_path, env=ascii_only).stdout == "9.0 \\xb1 1.0\n"
