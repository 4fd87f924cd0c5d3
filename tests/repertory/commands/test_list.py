"""Provenance, `list` and `--version`."""

import json
import shutil
import subprocess
import sys
from importlib import metadata

from harness import ROOT, train_small
from typer.testing import CliRunner

import repertory
from repertory.cli import app


def printed(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def test_each_launch_records_its_command_versions_and_commit_and_no_secret(tmp_path, monkeypatch):
    def git(*arguments):
        return subprocess.check_output(["git", "-c", "user.name=t", "-c", "user.email=t@t", *arguments], text=True)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "code.py").write_text("1")
    git("init", "-q")
    git("add", "code.py")
    git("commit", "-qm", "First")
    monkeypatch.setenv("WANDB_API_KEY", "hidden")
    arguments = ["--seed=3", "--set=env.kwargs.api_key=hidden", "--token", "hidden", "https://me:hidden@host/x"]
    monkeypatch.setattr(sys, "argv", ["/bin/repertory", *arguments])
    run = train_small("runs/a", {"stop.updates": 1}, seed=3)
    (tmp_path / "code.py").write_text("2")
    repertory.resume(run, settings={"stop.updates": 2}, serial=True)

    (listed,) = json.loads(printed("list", "--json"))
    assert [listed[key] for key in ("path", "state", "seed", "updates")] == ["runs/a", "finished", 3, 2]
    first, second = listed["launches"]
    commit = git("rev-parse", "HEAD").strip()
    assert (first["git"], second["git"]) == ({"commit": commit, "clean": True}, {"commit": commit, "clean": False})
    assert first["command"][:3] == ["repertory", "--seed=3", "--set=env.kwargs.api_key=***"]
    assert first["versions"]["torch"] == metadata.version("torch")
    assert "hidden" not in (run.path / "provenance.json").read_text()
    assert f"{commit[:8]}-dirty" in printed("list")


def test_list_finds_stored_runs_at_any_depth_and_names_one_that_it_cannot_read(tmp_path):
    for name in ("deep/down/good", "damaged"):
        shutil.copytree(ROOT / "tests/fixtures/dqn-format-1", tmp_path / name)
    (tmp_path / "damaged/config.toml").write_text("[")
    damaged, good = json.loads(printed("list", tmp_path, "--json"))
    assert damaged["state"] == "unreadable" and "not valid TOML" in damaged["reason"]
    assert (good["algorithm"], good["launches"]) == ("dqn", [])
    assert len(printed("list", tmp_path).splitlines()) == 3


def test_version_is_the_installed_one():
    assert printed("--version") == f"repertory {metadata.version('repertory')}\n"
