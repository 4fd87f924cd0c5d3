"""What a run says of itself: why it ended, who is silent, and the user's own numbers."""

import json
import os
import pty
import shutil
import signal
import time

import psutil
import pytest
from harness import command, flags, metrics, train_small, wait_for
from runs import PROBE, advances, opened, status_when

import repertory
from deploy.placement import Placement
from protocol.errors import RunError
from protocol.formats.checkpoint import Checkpoint
from protocol.formats.metrics import format_score, prefix_collisions
from protocol.formats.run_folder import RunFolder, RunStatus
from protocol.messages import Report
from repertory._api.evaluation import evaluate
from repertory._launch.prepare import prepare_new
from repertory._launch.resume import prepare_resume
from repertory._views.console import describe_status
from repertory._views.history import History
from repertory._views.watch import screen

UNEVALUATED = {"evaluation.episodes": 0}


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    return train_small(tmp_path_factory.mktemp("ended")).path


def test_statistics_keep_their_names_unless_a_row_has_that_key(tmp_path):
    names = ["step", "elo", "seconds", "mean_return", "loss", "kind", "tasks", "against", "coins"]
    run = train_small(tmp_path, {"env.id": "chatty:Statistics-v0", "env.kwargs.names": names})
    learned, scored = metrics(run, "learner")[-1], metrics(run, "evaluation")[-1]
    assert (run.status()["score"], learned["step"], learned["mean_return"], scored["step"]) == (5, 60, 5, 60)
    result = evaluate(run.path, "latest", 2, 0)
    for row, plain in ((learned, {"elo", "tasks", "against"}), (scored, {"loss"}), (result, {"loss"})):
        expected = {name if name in {*plain, "coins"} else f"statistics/{name}" for name in names}
        assert {key for key, value in row.items() if value == 0.125} == expected


def test_a_prefixed_name_never_replaces_another():
    renamed = prefix_collisions({"step": 1, "own/step": 2}, (), "own/")
    assert renamed == {"own/own/step": 1, "own/step": 2}


@pytest.mark.parametrize(("score", "text"), [(0.015, "0.015"), (-2.345e-5, "-2.35e-05"), (1, "1.0"), (475.26, "475.3")])
def test_a_small_score_keeps_its_digits(score, text, ended):
    status = RunFolder(ended).status()
    status.score = score
    assert format_score(score) == text and f"evaluation {text}\n" in describe_status(status)


@pytest.mark.parametrize(("size", "text"), [(64, ": 64 of 64 items in"), (96, ": full, with 96 items in")])
def test_a_table_past_its_capacity_is_shown_as_full(size, text, ended):
    status = RunFolder(ended).status()
    (table,) = status.replay[0].tables.values()
    table.size, table.capacity = size, 64
    assert text in describe_status(status)


def test_an_ended_run_shows_no_rates_and_names_its_limit(ended):
    text = describe_status(RunFolder(ended).status())
    assert "it reached stop.updates = 60" in text and "learner " in text
    assert not [word for word in ("/s", "per second", "busy", "waiting", "Warning") if word in text]


@pytest.mark.parametrize(
    ("limit", "reason"), [({"stop.steps": 300}, "stop.steps = 300"), ({"stop.minutes": 1e-6}, "stop.minutes = 1e-06")]
)
def test_a_run_names_the_limit_that_ended_it_and_start_up_does_not_cost_it_its_first_update(limit, reason, tmp_path):
    run = train_small(tmp_path, UNEVALUATED | {"stop.updates": 10**6} | limit)
    for text in (describe_status(RunFolder(run.path).status()), (tmp_path / "learner.log").read_text()):
        assert reason in text
    assert run.status()["updates"]


def test_a_run_that_made_no_update_has_failed(tmp_path, monkeypatch):
    monkeypatch.setattr("protocol.settings.GRACE_SECONDS", 0)
    with pytest.raises(RunError, match="it made no update"):
        train_small(tmp_path, {"stop.minutes": 1e-6})
    assert RunFolder(tmp_path).status().state == "failed"


@pytest.mark.parametrize("contents", [b"", b"\0" * 900, b'{"format": 1, "sta', None])
def test_a_run_whose_status_was_lost_in_a_power_cut_has_a_status_and_resumes(contents, ended, tmp_path):
    folder = RunFolder(shutil.copytree(ended, tmp_path / "run"))
    before = folder.status()
    (folder.path / "status.json").unlink()
    if contents is not None:
        (folder.path / "status.json").write_bytes(contents)
    with folder.metrics.open("ab") as file:
        file.write(b'{"format":1,"kind":"lea')
    rebuilt = folder.status()
    assert (rebuilt.updates, rebuilt.score, rebuilt.state) == (60, before.score, "stopped")
    assert 0 < rebuilt.seconds <= before.seconds and 0 < rebuilt.env_steps <= before.env_steps
    prepare_resume(folder.path, UNEVALUATED | {"stop.updates": 65}, None, time.monotonic()).supervise(
        Placement(serial=True)
    )
    (folder.path / "status.json").unlink()
    assert (folder.status().updates, folder.status().launch) == (65, 1)


def test_hundreds_of_actors_take_a_line_for_each_host():
    actors = [Report("actor", slot, f"cpu-{slot % 3}", 1, 7 + slot, rate=10, waiting=0.25) for slot in range(300)]
    pending = {f"actor-{slot}": "waiting for memory" for slot in range(300, 400)}
    restarts = {report.name: 1 + (report.slot == 99) for report in actors}
    lines = describe_status(RunStatus(1, "training", actors=actors, pending=pending, restarts=restarts)).splitlines()
    assert len(lines) == 7 and max(map(len, lines)) < 120
    assert lines[3] == "100 actors cpu-1, 1,000 steps/s, waiting 25%, oldest weights 8"
    assert lines[5].endswith("actor-304 and 95 more pending: waiting for memory")
    assert lines[6].startswith("restarts: actor-99 2, actor-0 1,")


def test_a_status_of_a_later_format_is_refused_and_not_rebuilt(ended, tmp_path):
    folder = RunFolder(shutil.copytree(ended, tmp_path / "run"))
    (folder.path / "status.json").write_text('{"format": 2}')
    with pytest.raises(repertory.InputError, match="format 2"):
        folder.status()


@pytest.mark.parametrize("step", [1, 25], ids=["while it is tried", "while it is played"])
@pytest.mark.slow
def test_an_environment_that_exits_with_code_0_fails_the_run(step, tmp_path):
    changes = UNEVALUATED | {"env.id": "chatty:Exiting-v0", "env.kwargs.at_step": step}
    with pytest.raises(repertory.RunError, match=r"chatty.py, line \d+, called sys.exit\(0\)"):
        train_small(tmp_path / "a", changes)
    result = command("train", "dqn-cartpole", "--serial", "--out", tmp_path / "b", *flags(changes))
    assert result.returncode == 1 and "called sys.exit(0)" in result.stderr


def test_a_frame_of_the_live_screen_reads_only_the_new_rows(ended, tmp_path):
    class Unread(dict):
        def __getattribute__(self, name):
            raise AssertionError("an old row was read again")

    folder = RunFolder(shutil.copytree(ended, tmp_path / "run"))
    history = History(folder)
    screen(folder.status(), history, 40)
    for rows in history.rows.values():
        rows[:] = [Unread()] * len(rows)
    folder.record("learner", {"step": 61, "env_steps": 999, "seconds": 9, "loss": 7})
    history.read_new_rows()
    screen(folder.status(), history, 40)
    assert history.points("learner", "", "step", "loss")[-2:, 0].tolist() == [60, 61]


@pytest.mark.slow
def test_status_names_a_silent_role_and_a_closed_terminal_saves_and_stops_the_run(spawn, tmp_path):
    terminal, device = pty.openpty()
    changes = PROBE | UNEVALUATED | {"learner.checkpoint_seconds": 1000}
    process = spawn("train", "dqn-cartpole", "--out", tmp_path, *flags(changes), stdout=device, stderr=device)
    os.close(device)
    os.set_blocking(terminal, False)
    run = opened(tmp_path)

    def drained(condition):
        def check(status):
            with open(terminal, "rb", buffering=0, closefd=False) as screen_output:
                screen_output.read()
            return condition(status)

        return status_when(run, check)

    live = drained(lambda status: status["updates"] and status["actors"])
    pids = {"replay": live["replay"][0]["pid"], "actor-0": live["actors"][0]["pid"], "supervisor": live["pid"]}
    for name, pid in pids.items():
        psutil.Process(pid).suspend()
        try:
            drained(lambda status, name=name: name in status["silent"] and not status["pending"])
            text = describe_status(RunFolder(tmp_path).status())
        finally:
            psutil.Process(pid).resume()
        assert f"{name} has been silent for" in text and "bottleneck" not in text
        assert ("updates/s" in text) == (name == "actor-0")
        drained(lambda status: not status["silent"] and status["actors"])

    os.close(terminal)
    updates = advances(run)["updates"]
    for _ in range(2):  # from the shell, and from the kernel as the shell ends
        os.killpg(process.pid, signal.SIGHUP)
        time.sleep(0.01)
    wait_for(lambda: process.poll() is not None)
    status = json.loads((tmp_path / "status.json").read_text())
    assert (status["state"], status["reason"], status["restarts"]) == ("stopped", "on request (SIGHUP)", {})
    assert Checkpoint.read(tmp_path / "checkpoints/latest").counters.updates >= updates


@pytest.mark.parametrize(("preset", "ratio", "advised"), [("dqn", 8, True), ("dqn", 0, False), ("ppo", 8, False)])
def test_the_replay_ratio_is_advised_only_where_it_has_an_effect(tmp_path, preset, ratio, advised):
    changes = {"env.id": "CartPole-v1", "replay.samples_per_insert": ratio}
    launch = prepare_new(preset, changes, tmp_path, time.monotonic(), Placement(serial=True))
    os.close(launch.lock)
    status = launch.folder.saved_status()
    status.state = "training"
    for status.bottleneck in ("actors", "learner"):
        assert ("samples_per_insert" in describe_status(status)) == advised


def test_an_outside_task_needs_no_flags_and_its_run_says_that_no_actor_came(tmp_path, monkeypatch):
    monkeypatch.setattr("protocol.settings.GRACE_SECONDS", 0)
    settings = {"env.kwargs": {"observation": [4], "actions": 2}}
    run = repertory.train("dqn", env="Repertory/Outside-v0", minutes=1e-6, out=tmp_path, settings=settings, serial=True)
    assert run.status()["state"] == "stopped" and "no outside actor" in run.status()["reason"]
