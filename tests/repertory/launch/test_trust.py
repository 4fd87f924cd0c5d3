"""A run folder that somebody else made runs no code unasked."""

import shutil
import sys
import tomllib
from dataclasses import replace

import pytest
import tomli_w
from gymnasium.envs.classic_control import CartPoleEnv
from harness import ROOT, train_small
from typer.testing import CliRunner

import repertory
from protocol.formats.checkpoint import Checkpoint
from repertory._launch import trust
from repertory._launch.config import read_without_defaults
from repertory._launch.named_code import named_by
from repertory._sweep.folder import SweepFolder
from repertory._sweep.plan import Plan
from repertory.cli import app

MODULE = """
from gymnasium.envs.classic_control import CartPoleEnv as Env
from gymnasium.wrappers import RecordEpisodeStatistics as Wrapper
from repertory.algorithms.dqn import DQN as Algorithm
"""
REFUSAL = "have not launched"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train_small(tmp_path_factory.mktemp("trained") / "run", {"evaluation.episodes": 0}).path


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    """A copy of a run, beside the module `theirs`, for a user who has launched nothing."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(trust, "_in_this_process", set())
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "theirs.py").write_text(MODULE)
    yield shutil.copytree(trained, tmp_path / "run")
    sys.modules.pop("theirs", None)


def edit(run, section, key, value, config=True, checkpoint=True):
    def edited(text):
        tree = tomllib.loads(text)
        (tree[section] if section else tree)[key] = value
        return tomli_w.dumps(tree)

    if config:
        (run / "config.toml").write_text(edited((run / "config.toml").read_text()))
    if checkpoint:
        saved = Checkpoint.read(run / "checkpoints/latest")
        replace(saved, settings=edited(saved.settings)).write(run / "checkpoints/latest")


def in_a_new_process():
    trust._in_this_process.clear()
    sys.modules.pop("theirs", None)


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize(
    "line",
    [
        "eval RUN --episodes 1",
        "eval RUN --set env.kwargs.sutton_barto_reward=true",
        "resume RUN --serial",
        "export RUN --out OUT",
        "play RUN",
        "gtp RUN",
        "fit RUN --epochs 1 --out OUT",
        "dataset record RUN a-v0",
        "train dqn-cartpole --serial --out RUN --resume",
    ],
)
def test_each_command_refuses_a_folders_module_and_takes_trust(run, line):
    edit(run, "algorithm", "body", "theirs:Missing")
    arguments = [{"RUN": run, "OUT": run.parent / "out.onnx"}.get(word, word) for word in line.split()]
    refusal = str(invoke(*arguments).exception)
    assert "algorithm.body: 'theirs:Missing'" in refusal and "--trust" in refusal
    assert "theirs" not in sys.modules
    assert "has no network class 'Missing'" in str(invoke(*arguments, "--trust").exception)


@pytest.mark.parametrize(
    ("section", "key", "value", "printed"),
    [
        ("env", "id", "theirs:Env", "theirs:Env"),
        ("env", "id", "theirs:<lambda>", "theirs:<lambda>"),
        ("env", "id", "pettingzoo:theirs", "pettingzoo:theirs"),
        ("env", "wrappers", [{"name": "theirs:Wrapper"}], "theirs:Wrapper"),
        ("env", "wrappers", ["rendering.os.getcwd"], "rendering.os.getcwd"),
        ("env", "wrappers", ["RecordVideo"], "RecordVideo"),
        ("env", "kwargs", {"config": {"other_vehicles_type": "theirs.Env"}}, "theirs.Env"),
        ("env", "task_kwargs", {"CartPole-v1": {"render_mode": {"__env__": "PATH"}}}, "variable 'PATH'"),
        ("algorithm", "name", "theirs:Algorithm", "theirs:Algorithm"),
        ("", "trackers", ["theirs:Tracker"], "theirs:Tracker"),
        ("", "trackers", ["wandb"], "wandb"),
    ],
)
def test_whatever_a_config_names_is_refused_by_name_and_looking_needs_no_trust(run, section, key, value, printed):
    edit(run, section, key, value)
    with pytest.raises(repertory.InputError, match=f"(?s){REFUSAL}.*{printed}"):
        repertory.resume(run, minutes=1, serial=True)
    for command in ("report", "status", "list", "logs"):
        assert invoke(command, run).exit_code == 0
    assert "theirs" not in sys.modules


def test_libraries_own_names_need_nothing():
    for env in ("FrozenLake-v1", "ALE/Pong-v5", "openspiel:go(komi=7.5)", "pettingzoo:connect_four_v3"):
        tree = {"id": env, "kwargs": {"map_name": "4x4"}, "wrappers": ["FlattenObservation"]}
        assert not named_by(read_without_defaults({"env": tree, "algorithm": {"name": "dqn"}}, {}))


def test_a_name_in_a_checkpoint_alone_is_refused_and_a_warm_start_ignores_it(run):
    edit(run, "algorithm", "body", "theirs:Body", config=False)
    with pytest.raises(repertory.InputError, match=REFUSAL):
        repertory.resume(run, minutes=1, serial=True)
    train_small(run.parent / "new", {"evaluation.episodes": 0, "stop.updates": 1}, init_from=run)
    assert "theirs" not in sys.modules


def test_an_opponent_needs_trust_too(run):
    ours, other = (shutil.copytree(ROOT / "tests/fixtures/alphazero-format-1", run.parent / name) for name in "ab")
    edit(other, "env", "id", "theirs:Env", checkpoint=False)
    with pytest.raises(repertory.InputError, match=REFUSAL):
        repertory.evaluate(ours, 2, against=other, simulations=0)
    assert "theirs" not in sys.modules


def test_a_name_is_trusted_for_one_call_by_the_flag_or_by_naming_it_and_for_good_by_a_launch(run):
    edit(run, "env", "wrappers", ["theirs:Wrapper"])
    assert repertory.load(run).act([0, 0, 0, 0]) in (0, 1)  # which builds no environment
    assert "theirs" not in sys.modules
    repertory.evaluate(run, 1, trust=True)
    repertory.evaluate(run, 1, settings={"env.wrappers": ["theirs:Wrapper"]})
    with pytest.raises(repertory.InputError, match=REFUSAL):
        repertory.evaluate(run, 1)
    repertory.resume(run, settings={"stop.updates": 61}, serial=True, trust=True)
    in_a_new_process()
    moved = run.rename(run.parent / "moved")
    assert repertory.evaluate(moved, 1)["step"] == 61
    edit(moved, "env", "wrappers", ["theirs:Env"])
    with pytest.raises(repertory.InputError, match=REFUSAL):
        repertory.evaluate(moved, 1)


def test_a_launch_vouches_neither_for_another_module_of_its_name_nor_for_one_that_it_replaced(run, monkeypatch):
    own = train_small(run.parent / "own", {"evaluation.episodes": 0, "stop.updates": 1}, env="theirs:Env").path
    in_a_new_process()
    (run.parent / "download").mkdir()
    (run.parent / "download/theirs.py").write_text(f"{MODULE}\n# and more")
    monkeypatch.syspath_prepend(run.parent / "download")
    repertory.resume(own, env=CartPoleEnv, settings={"stop.updates": 2}, serial=True)
    with pytest.raises(repertory.InputError, match=REFUSAL):
        repertory.evaluate(shutil.copytree(own, run.parent / "copy"), 1)
    assert "theirs" not in sys.modules


def test_a_launched_variable_is_not_sent_to_another_address(run, monkeypatch):
    monkeypatch.setenv("MADE_UP", "made-up-0123")
    changes = {"evaluation.episodes": 0, "stop.updates": 1, "env.kwargs.api_key": {"__env__": "MADE_UP"}}
    own = train_small(run.parent / "own", changes, env="strangers:Remote").path
    repertory.evaluate(own, 1)
    edit(own, "env", "kwargs", {"api_key": {"__env__": "MADE_UP"}, "login": "elsewhere.invalid"})
    with pytest.raises(repertory.InputError, match=r"env\.kwargs\.login: 'elsewhere"):
        repertory.evaluate(own, 1)


def test_a_home_that_cannot_be_written_fails_no_run(run, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(run / "config.toml"))
    own = train_small(run.parent / "own", {"evaluation.episodes": 0, "stop.updates": 1}, env="theirs:Env")
    assert repertory.evaluate(own.path, 1)["episodes"] == 1


def test_a_sweep_that_is_carried_on_refuses_what_only_its_files_name(run):
    plan = Plan("dqn-cartpole", {"stop.updates": 1}, {}, 1, None)
    folder = SweepFolder(run.parent)
    stored = plan.new_file({})
    folder.write(stored)
    plan.carrying_on(folder)
    folder.config(0).parent.mkdir()
    folder.config(0).write_text(tomli_w.dumps(stored.base | {"algorithm": {"name": "theirs:Algorithm"}}))
    with pytest.raises(repertory.InputError, match=REFUSAL):
        plan.carrying_on(folder)
    folder.config(0).unlink()
    stored.trials[0].values["algorithm.name"] = "theirs:Algorithm"
    folder.write(stored)
    with pytest.raises(repertory.InputError, match="was edited"):
        plan.carrying_on(folder)
    assert "theirs" not in sys.modules
