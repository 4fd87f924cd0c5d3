"""A secret stays in config.toml, or in its environment variable."""

import os
import subprocess
import sys
import tomllib

import numpy as np
import pytest
from harness import command, flags, train_small
from strangers import Remote

import repertory
from actors.environments.copies import Copies
from deploy.ray.worker import ProcessEnvironment
from protocol.errors import redact_tracebacks
from protocol.process.variables import with_variables
from protocol.secrets import note_secrets, redacted
from repertory._launch.config import read_settings
from repertory._report.page import write_report
from repertory._sweep.space import parse_vary

KEY = "made-up-0123456789"
QUICK = {"evaluation.episodes": 1, "stop.updates": 1}


def holders(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return sorted(str(path.relative_to(folder)) for path in files if KEY.encode() in path.read_bytes())


def test_what_is_masked_and_what_is_not():
    plain = {"max_tokens": 5, "use_token": True, "author": "me", "api_key": {"__env__": "A"}, "url": "http://a/b?c=d"}
    assert redacted(plain) == plain
    secret = {"a": [{"Authorization": "x"}], "secret_key": 1234, "url": "http://me:x@a/b?token=x&c=d"}
    assert redacted(secret) == {
        "a": [{"Authorization": "***"}],
        "secret_key": "***",
        "url": "http://***@a/b?token=***&c=d",
    }


def test_a_key_is_only_in_a_private_config_which_git_leaves_out(tmp_path):
    tracker = {"name": "strangers:KeepsSettings", "kwargs": {"token": KEY}}
    run = train_small(tmp_path, QUICK | {"env.kwargs.api_key": KEY, "trackers": [tracker]}, env="strangers:Remote")
    write_report([run.path])
    assert (tmp_path / "tracked.txt").read_text().endswith(KEY[::-1])
    assert holders(tmp_path) == ["config.toml"]
    assert (tmp_path / "config.toml").stat().st_mode & 0o077 == 0
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    added = subprocess.check_output(["git", "add", "--dry-run", "."], cwd=tmp_path, text=True)
    assert "metrics.jsonl" in added
    assert not any(name in added for name in ("config.toml", "keys.json", "connection.json", "control.json"))


def test_an_error_that_quotes_a_key_is_masked_in_the_log_the_status_and_the_traceback(tmp_path, monkeypatch, capsys):
    changes = QUICK | {"env.kwargs.api_key": KEY, "env.kwargs.refuse_after": str(tmp_path / "config.toml")}
    with pytest.raises(PermissionError) as error:
        train_small(tmp_path, changes, env="strangers:Remote")
    monkeypatch.setattr(sys, "excepthook", None)
    redact_tracebacks()
    sys.excepthook(error.type, error.value, error.tb)
    assert capsys.readouterr().err.endswith("the server refused ***\n")
    assert "refused ***" in (tmp_path / "status.json").read_text()
    assert holders(tmp_path) == ["config.toml"]


def test_the_command_masks_a_key_in_the_error_of_an_environment(tmp_path):
    changes = QUICK | {"env.kwargs.api_key": KEY, "env.kwargs.refuse_after": str(tmp_path / "config.toml")}
    result = command(
        "train", "dqn-cartpole", "--env", "strangers:Remote", "--serial", "--out", tmp_path, *flags(changes)
    )
    assert result.returncode == 1 and "the server refused ***" in result.stderr
    assert KEY not in result.stdout + result.stderr


def test_the_error_of_a_copy_that_is_rebuilt_quotes_no_key(tmp_path, caplog):
    refusing = tmp_path / "refusing"
    note_secrets({"api_key": KEY})
    copies = Copies("strangers:Remote", lambda: Remote(api_key=KEY, refuse_after=refusing), 1)
    copies.reset(seed=0)
    refusing.touch()
    copies.step(np.zeros(1, int))
    assert list(copies.errors.values()) == ["PermissionError: the server refused ***"]
    assert "the server refused ***" in caplog.text and KEY not in caplog.text


def test_a_refusal_quotes_no_key(tmp_path):
    with pytest.raises(repertory.InputError, match="does not take") as refusal:
        train_small(tmp_path / "a", {"env.kwargs.password": "abc12"})
    assert "abc12" not in str(refusal.value)
    (tmp_path / "run.toml").write_text("[env.kwargs]\napi_key = not-in-quotes")
    with pytest.raises(repertory.InputError, match=r"api_key =\*\*\*"):
        read_settings(tmp_path / "run.toml")


def test_a_variable_is_read_at_each_launch_and_never_stored(tmp_path, monkeypatch):
    log = tmp_path / "log"
    changes = QUICK | {"env.kwargs.login": {"__env__": "MADE_UP"}, "env.kwargs.log": str(log)}
    with pytest.raises(repertory.InputError, match="variable MADE_UP, which is not set"):
        train_small(tmp_path / "a", changes, env="strangers:Remote")
    monkeypatch.setenv("MADE_UP", KEY)
    run = train_small(tmp_path / "a", changes, env="strangers:Remote")
    assert not holders(tmp_path) and log.read_text().split()[-1] == KEY[::-1]
    assert redacted({"login": KEY}) == {"login": "***"}  # as in the spec that a data set stores
    monkeypatch.setenv("MADE_UP", "rotated")
    repertory.resume(run, settings={"stop.updates": 2}, serial=True)
    assert log.read_text().split()[-1] == "detator"
    assert tomllib.loads((run.path / "config.toml").read_text())["env"]["kwargs"]["login"] == {"__env__": "MADE_UP"}
    monkeypatch.delenv("MADE_UP")
    assert repertory.load(run).act([0, 0, 0, 0]) in (0, 1)
    with pytest.raises(repertory.InputError, match="MADE_UP, which is not set"):
        repertory.evaluate(run, 1)


def test_a_worker_on_another_host_gets_the_variables_that_the_supervisor_read(monkeypatch):
    monkeypatch.setattr("protocol.process.variables.READ", {})
    monkeypatch.setattr("sys.path", [])
    monkeypatch.setenv("MADE_UP", KEY)
    with_variables({"login": {"__env__": "MADE_UP"}})
    environment = ProcessEnvironment.capture("head")
    del os.environ["MADE_UP"]
    environment.restore(same_node=False)
    assert os.environ["MADE_UP"] == KEY


@pytest.mark.slow
def test_a_sweeps_runs_get_a_key_that_none_of_its_own_files_holds(tmp_path):
    settings = flags(QUICK | {"env.kwargs.api_key": KEY, "env.kwargs.log": str(tmp_path / "log")})
    arguments = ["sweep", "dqn-cartpole", "--env=strangers:Remote", "--serial", "--seeds=1", "--out=s", *settings]
    result = command(*arguments, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert holders(tmp_path) == ["s/trial-0-seed-0/config.toml"]
    assert set((tmp_path / "log").read_text().split()[1::2]) == {KEY[::-1]}
    with pytest.raises(repertory.InputError, match=r"env\.kwargs\.api_key holds \*\*\*"):
        repertory.train(tmp_path / "s/best.toml", out=tmp_path / "again", serial=True)


def test_a_sweep_varies_secrets_only_as_variables():
    assert parse_vary(['env.kwargs.token=[{ __env__ = "A" }, { __env__ = "B" }]'])
    with pytest.raises(repertory.InputError, match="lists a secret"):
        parse_vary(['env.kwargs.token=["a", "b"]'])
