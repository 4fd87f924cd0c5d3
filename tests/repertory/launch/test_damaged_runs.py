"""A run folder with a missing or damaged file, or NaN in its replay, gets an error or a repair that lets it go on."""

import re
import shlex
import shutil
import time

import numpy as np
import pytest
from harness import Stage, metrics, optimizer_steps, small_experiment, train_small
from typer.testing import CliRunner

import repertory
from deploy.placement import Placement
from protocol.errors import InputError
from protocol.tables import Chunks, TableSpec
from repertory._api.run import Run
from repertory._commands.fit import fit
from repertory._launch.resume import prepare_resume
from repertory.cli import app

KEEPING = {"learner.checkpoint_seconds": 1e-9, "learner.keep_every": 5, "stop.updates": 12}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train_small(tmp_path_factory.mktemp("trained"), KEEPING).path


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "a run")


def resume(path, changes=None, **options):
    launch = prepare_resume(path, {"stop.updates": 20} | (changes or {}), None, time.monotonic(), **options)
    launch.supervise(Placement(serial=True))


def damage(path):
    """Flip the bits of the file's middle byte."""
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0xFF
    path.write_bytes(data)


def test_a_trained_run_without_checkpoints_is_refused(run, tmp_path):
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(InputError, match="missing or empty, although the run took 12 updates"):
        resume(run)
    with pytest.raises(InputError, match="missing or empty"):
        fit(run, 1, tmp_path / "fit", {})


@pytest.mark.parametrize("spoil", [damage, lambda path: path.unlink()])
def test_a_lost_latest_names_the_readable_checkpoints_and_a_command_that_works(run, spoil):
    spoil(run / "checkpoints/latest")
    damage(run / "checkpoints/step-10")
    with pytest.raises(InputError, match=r"has kept step-0, step-5\. ") as refusal:
        resume(run)
    words = shlex.split(re.search("`repertory (.*)`", str(refusal.value))[1])
    result = CliRunner().invoke(app, [*words, "--serial"])
    assert result.exit_code == 0, result.exception
    assert "Going back to update 5. " in (run / "learner.log").read_text()
    assert "Restored update 5 " in (run / "learner.log").read_text()
    assert optimizer_steps(run / "checkpoints/latest", "q/adam") == 12
    assert (run / "checkpoints/before-resume-1/step-10").exists()


def test_loading_or_starting_from_a_damaged_latest_names_the_others(run, tmp_path):
    damage(run / "checkpoints/latest")
    with pytest.raises(InputError, match="for --checkpoint: best, 0, 5, 10"):
        repertory.load(run)
    with pytest.raises(InputError, match="has kept step-0, step-5, step-10"):
        train_small(tmp_path / "warm", init_from=run)


def test_resume_takes_only_a_kept_step(run):
    with pytest.raises(InputError, match=r"a kept step \(0, 5, 10\), not 'best'"):
        resume(run, checkpoint="best")


@pytest.mark.slow
def test_a_damaged_best_is_refused_at_launch_and_deleting_it_is_enough(run):
    damage(run / "checkpoints/best")
    with pytest.raises(InputError, match="Delete it and resume"):
        resume(run)
    (run / "checkpoints/best").unlink()
    (run / "checkpoints/step-0").unlink()
    before = len(metrics(run, "evaluation"))
    resume(run, {"stop.updates": 300, "learner.checkpoint_seconds": 20})
    assert len(metrics(run, "evaluation")) > before + 1, "the evaluator worked before the final weights"


@pytest.mark.parametrize("name", ["keys.json", "connection.json"])
def test_damaged_keys_are_refused_at_launch_and_deleting_them_is_enough(run, name):
    (run / name).write_text("")
    with pytest.raises(InputError, match=f"{name}.*Delete it and resume"):
        resume(run)
    (run / name).unlink()
    resume(run)
    assert Run(run).status()["updates"] == 20


@pytest.mark.parametrize(
    ("pattern", "spoil"),
    [
        ("server.json", lambda path: path.unlink()),
        ("tables/steps/snapshot", lambda path: path.unlink()),
        ("tables/steps/snapshot", damage),
        ("tables/steps/*.segment", damage),
        ("tables/steps/*.segment", lambda path: path.unlink()),
        ("server.json", lambda path: path.write_text("")),
    ],
)
def test_a_damaged_journal_is_refused_at_launch_with_advice(run, pattern, spoil):
    spoil(path := min((run / "replay").glob(pattern)))
    with pytest.raises(InputError, match=f"{path.parent.name}/.*--init-from"):
        resume(run)
    assert Run(run).status()["state"] == "finished"


def test_a_run_of_format_1_whose_replay_holds_nan_goes_on_with_all_its_items(run, tmp_path):
    experiment = small_experiment()
    # Without declared fields, the table takes whatever an earlier release stored.
    tables = {"steps": TableSpec(experiment.run.replay.capacity)}
    experiment.tables = lambda: tables
    stage = Stage(run, experiment)
    rows = {
        name: np.zeros((200, *field.shape), field.dtype) for name, field in experiment.tasks[0].row_fields().items()
    }
    rows["observation"][:, 0], rows["reward"][:7] = np.nan, np.inf
    stage.client.add("steps", Chunks(rows, per_chunk={"weights_version": np.zeros(1, np.int64)}))
    stage.client.flush()
    inserted = stage.status().tables["steps"].inserted
    stage.server.close()
    (run / "config.toml").write_text((run / "config.toml").read_text().replace("format = 2", "format = 1"))

    fit(run, 1, tmp_path / "fit", {})
    resume(run, {"actors.count": 0, "replay.samples_per_insert": 0})
    for folder in (tmp_path / "fit", run):
        log = (folder / "learner.log").read_text()
        assert re.findall(r"infinity in '(\w+)'.* set to 0: (\d+)", log) == [("observation", "200"), ("reward", "7")]
    status = Run(run).status()
    assert (status["state"], status["replay"][0]["tables"]["steps"]["inserted"]) == ("finished", inserted)
