"""A run records an episode for its report, at no risk to itself or to its environment."""

import os

import pytest
from harness import train_small
from PIL import Image

import repertory
from actors.evaluation import run_videos
from actors.evaluation.run_videos import forked
from repertory._report.page import write_report


def caption(path):
    with Image.open(path) as image:
        return image.info["comment"].decode()


def test_the_episode_is_one_that_the_last_evaluation_played_and_the_report_plays_none(tmp_path, monkeypatch):
    monkeypatch.setattr(run_videos, "RENDER_AFTER_SECONDS", 0)
    log = tmp_path / "log"
    run = train_small(tmp_path / "a", {"env.kwargs.log": str(log), "evaluation.episodes": 1}, env="strangers:Rig")
    score = run.metrics("evaluation")[-1]["mean_return"]
    text = f"strangers:Rig as the agent saw it, return {score:g} in {score:g} steps, after 60 updates"
    assert caption(run.path / "episode.gif") == text
    moves = log.read_text()
    assert "r" not in moves
    assert text in write_report([run.path]).read_text()
    assert log.read_text() == moves


def test_a_long_run_of_a_librarys_simulator_is_rendered(tmp_path, monkeypatch):
    monkeypatch.setattr(run_videos, "RENDER_AFTER_SECONDS", 0)
    monkeypatch.setattr(run_videos, "RENDER_SECONDS", 100)
    run = train_small(tmp_path, {"evaluation.max_steps": 5})
    assert caption(run.path / "episode.gif") == "CartPole-v1, return 5 in 5 steps, after 60 updates"


@pytest.mark.parametrize(("how", "cause"), [("raises", "there is no display"), ("aborts", "crashed")])
def test_a_broken_renderer_costs_only_the_videos(tmp_path, how, cause):
    run = train_small(tmp_path, {"env.kwargs.how": how, "evaluation.video_every": 1}, env="strangers:BrokenScreen")
    assert (run.status()["state"], run.status()["restarts"]) == ("finished", {})
    assert cause in (tmp_path / "learner.log").read_text()
    assert "as the agent saw it" in caption(tmp_path / "episode.gif")


def test_work_that_hangs_is_killed(monkeypatch):
    monkeypatch.setattr("actors.evaluation.run_videos.CLOSING_SECONDS", 0)

    def hang():
        yield os.read(os.pipe()[0], 1)

    with pytest.raises(StopIteration, match="too long"):
        next(forked(hang, patience=0.1, limit=100))


@pytest.mark.slow
def test_a_board_game_is_recorded_as_its_text(tmp_path, monkeypatch):
    monkeypatch.setattr(run_videos, "RENDER_SECONDS", 100)
    settings = {"stop.updates": 1, "replay.min_size": 64, "evaluation.episodes": 2, "algorithm.simulations": 2}
    repertory.train("alphazero-tic-tac-toe", out=tmp_path, serial=True, settings=settings)
    assert "for the first player" in caption(tmp_path / "episode.gif")
