"""scores.png, the live screen, videos and profiles."""

import io
import json
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from harness import command, metrics, train_small
from PIL import Image
from rich.console import Console

from actors.evaluation import video
from deploy.placement import Placement
from protocol.errors import InputError
from protocol.formats.run_folder import RunFolder
from protocol.messages import Report
from repertory._api.evaluation import record_episode
from repertory._launch.resume import prepare_resume
from repertory._views.chart import to_png
from repertory._views.history import History
from repertory._views.watch import screen, sparkline

HOSTILE = "<script>alert(1)<x> \"é' [bold] {0} &"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    changes = {
        "evaluation.video_every": 1,
        "evaluation.share": 1,
        "learner.log_seconds": 0.01,
        "evaluation.max_steps": 20,
    }
    path = train_small(tmp_path_factory.mktemp("views") / HOSTILE, changes).path
    launch = prepare_resume(path, {"stop.updates": 80, "evaluation.video_every": 0}, None, time.monotonic())
    launch.supervise(Placement(serial=True, profile=True))
    return RunFolder(path)


def test_a_run_leaves_its_scores_its_videos_and_each_roles_profile(run):
    colours = Image.open(run.path / "scores.png").getcolors(2**20)
    assert next(count for count, colour in colours if colour == (0x25, 0x63, 0xEB)) > 500, "the curve"
    steps = {row["step"] for row in metrics(run.path, "evaluation") if row["step"] <= 60}
    assert (
        {f"step-{step}.gif" for step in steps} >= {path.name for path in run.path.glob("videos/*")} >= {"step-60.gif"}
    )
    assert Image.open(run.path / "videos/step-0.gif").n_frames > 3
    for role, function in (
        ("learner", "run_backward"),
        ("actor-0", "(play)"),
        ("replay", "(step)"),
        ("evaluator", "(play)"),
    ):
        assert function in (run.path / f"profiles/{role}.txt").read_text()


# The plot area runs from column 116 to 1,080, and from row 512 up to row 64. Axes end at round numbers.
@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ([[0, 0, 0]], [(116, 288)]),  # a constant is centred
        ([[5, 1e-12, 0], [9, 1e-12, 0]], [(599, 288), (983, 288)]),  # x to 10
        ([[10, 15, 0], [35, 52, 0], [45, 35, 0]], [(309, 467), (791, 136), (983, 287)]),  # x to 50, y from 10 to 60
        ([[0, -1e30, 1e29], [1e9, 3, 0]], [(117, 448), (1079, 128)]),  # y from -12e29 to 2e29
        ([[0, 20, 15], [10, 30, 5]], [(117, 288), (1079, 139)]),  # the band spans 5 to 35, and so does the y axis
    ],
)
def test_the_points_of_scores_png_land_where_its_axes_put_them(points, expected):
    picture = Image.open(io.BytesIO(to_png("title", "axis", {"": np.array(points, float)})))
    assert [picture.getpixel(pixel) for pixel in expected] == [(0x25, 0x63, 0xEB)] * len(expected)


def test_the_live_screen_shows_the_wait_for_min_size_or_the_time_left_and_each_actor(run):
    def shown(status):
        with (console := Console(width=140)).capture() as capture:
            console.print(screen(status, History(run), height=21))
        return re.sub(" +", " ", capture.get())

    status = run.status()
    table = status.replay[0].tables["steps"]
    status.state = "training"
    status.progress = 0.25
    status.seconds = 60
    status.updates = 500
    status.actors = [Report("actor", slot, "[bold]", 1, updates=470, rate=1000) for slot in range(9)]
    status.learners = []
    status.restarts = {"actor-1": 2}
    status.bottleneck = "actors"
    status.actors_needed = 12
    table.size = table.capacity // 2
    table.samples_per_second = 800
    table.inserts_per_second = 100
    status.serial = False
    for part in (
        "25% of the budget, about 0:03:00 left",
        "actor-1 [bold] 1,000 steps 0% 30 updates 2",
        "4 more 4,000 steps",
        "50% full, 8.0 samples per insert",
        "bottleneck: actors (the learner waits for data: add actors",
        "12 would keep the learner busy",
    ):
        assert part in shown(status)
    assert re.search(r"return [▁-█]+ .*\nevaluation [▁-█]+ .*\nloss [▁-█]+", shown(status))
    status.state = "waiting"
    table.inserted = 40
    assert "40 of 100 items" in shown(status)
    assert sparkline(np.array([[0, 0, 0], [1, 7, 0], [2, 3, 0]])) == "▁█▄"
    assert "its budget is spent" in command("status", run.path, "--watch").stdout


@pytest.mark.slow
def test_eval_records_a_video_and_starts_neither_ray_nor_a_server(run, tmp_path):
    script = (
        "import atexit, sys, psutil, repertory.cli as c; atexit.register(lambda: print("
        "'ray' in sys.modules, psutil.Process().net_connections(), psutil.Process().children(), "
        "file=sys.stderr)); c.main()"
    )
    arguments = ["eval", run.path, "--episodes", "2", "--json", "--video", tmp_path / "a b.gif"]
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert (json.loads(result.stdout)["episodes"], result.stderr) == (2, "False [] []\n")
    assert Image.open(tmp_path / "a b.gif").size == (400, 267)
    for name, message in (("a.avi", "must end in"), ("gone/a.gif", "no folder")):
        with pytest.raises(InputError, match=message):
            video.check_video(tmp_path / name)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not installed")
@pytest.mark.parametrize("name", ["-a:b.mp4", "a.webm"])
def test_ffmpeg_writes_the_other_formats(run, name, tmp_path):
    episode = record_episode(run.path, "latest", 0)
    video.write_video(episode, tmp_path / name)
    count = ["ffprobe", "-v", "error", "-count_frames", "-show_entries", "stream=nb_read_frames", "-of", "csv=p=0"]
    assert int(subprocess.check_output([*count, f"file:{tmp_path / name}"])) == len(episode.frames)


def test_a_long_episode_of_an_environment_that_cannot_draw_is_thinned(tmp_path):
    changes = {"env.id": "games:Probe-v0", "env.kwargs.endless": True, "evaluation": {"max_steps": 1300, "episodes": 0}}
    episode = record_episode(train_small(tmp_path, changes | {"stop.updates": 1}).path, "latest", 0)
    assert 250 < len(episode.frames) <= 501 and "in 1,300 steps" in episode.caption
