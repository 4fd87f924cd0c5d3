"""The report, and its statistics over seeds."""

import base64
import hashlib
import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from harness import ROOT, train_small
from PIL import Image

from protocol.formats.run_folder import STATUS_FORMAT, RunFolder, RunStatus
from repertory._launch.config import read_settings
from repertory._report.page import write_report
from repertory._views.aggregate import combine, estimate

HOSTILE = "<script>alert(1)<x> \"é' %{y} $body {0} &"


class Page(HTMLParser):
    """The tags, texts, scripts and charts of a report."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.scripts, self.charts = [], [], [], {}
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.cdata_elem != "script":
            self.texts.append(data.strip())
        elif self.tags[-1][1].get("type") == "application/json":
            self.charts[self.texts[-1]] = json.loads(data)
        else:
            self.scripts.append(data)

    def traces(self, title, kind):
        return [trace for trace in self.charts[title]["env_steps"] if trace["meta"]["kind"] == kind]


def recorded(path, scores, changes):
    """A finished run that scored `scores` at 0, 100, 200... steps."""
    path.mkdir(parents=True)
    folder = RunFolder(path)
    folder.write_config(read_settings("dqn-cartpole", changes))
    for index, score in enumerate(scores):
        folder.record("evaluation", {"step": index, "env_steps": 100 * index, "seconds": index, "mean_return": score})
    folder.write_status(RunStatus(STATUS_FORMAT, "finished", score=scores[-1]))
    return folder


def test_curves_are_interpolated_and_one_that_has_ended_drops_out_or_keeps_its_value():
    curves = [np.array(points, float) for points in ([[0, 0], [4, 8]], [[0, 0], [1, 7], [4, 4]], [[0, 3], [2, 2]])]
    x, mean, _, _, counts = combine(curves, [False, False, False])
    assert (x.tolist(), mean.tolist(), counts.tolist()) == ([0, 1, 2, 4], [1, 11.5 / 3, 4, 6], [3, 3, 3, 2])
    assert combine(curves, [False, False, True])[1, -1] == 14 / 3


def test_a_folder_of_runs_is_grouped_by_all_settings_but_the_seed_and_each_group_has_its_own_colour(tmp_path):
    for seed, last in enumerate((0, 10, 20, 1000)):
        recorded(tmp_path / f"a/{seed}", [1, last], {"seed": seed, "learner.learning_rate": 0.5})
    for rate in range(1, 17):
        recorded(tmp_path / f"b/{rate}", [1, 2], {"learner.learning_rate": rate})
    assert write_report([tmp_path, tmp_path / "a/0"]) == tmp_path / "report.html"
    page = Page(tmp_path / "report.html")
    lines = page.traces("Evaluation return", "line")
    assert len({line["line"]["color"] for line in lines}) == len(lines) == 17
    assert (lines[0]["x"], lines[0]["y"]) == ([0, 100], [1, 15])
    interval = estimate([0, 10, 20, 1000])
    assert interval.low < 0 and interval.high > 1000
    assert [band["y"] for band in page.traces("Evaluation return", "band")] == [
        [1, pytest.approx(interval.low)],
        [1, pytest.approx(interval.high)],
    ]
    assert len(page.traces("Evaluation return", "seed")) == 4
    assert {"learner.learning_rate = 0.5", f"15.0 ({interval.low:.1f} to {interval.high:.1f})"} <= set(page.texts)


def test_a_group_says_how_many_of_its_runs_its_score_lacks(tmp_path):
    for seed in range(3):
        run = recorded(tmp_path / str(seed), [1, 5], {"seed": seed})
    run.write_status(RunStatus(STATUS_FORMAT, "failed"))
    assert {"3 (1 not finished)", "5.0 (5.0 to 5.0) without 1 unscored"} <= set(Page(write_report([tmp_path])).texts)


def test_a_report_needs_no_network_and_keeps_names_and_settings_text(tmp_path):
    run = train_small(tmp_path / HOSTILE, {"evaluation.max_steps": 5})
    other = RunFolder(shutil.copytree(run.path, tmp_path / "other"))
    other.write_config(
        read_settings(other.config, {"learner.init_from": f"</script>{HOSTILE}", "learner.batch_size": 8})
    )
    other.record_event("restart", other.status(), role=f"</script>{HOSTILE}")
    page = Page(write_report([run.path, other.path]))
    assert not {"x", "link", "iframe"} & {tag for tag, _ in page.tags}
    (source,) = (value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href"))
    assert source.startswith("data:image/gif")
    (policy,) = (attributes["content"] for _, attributes in page.tags if "http-equiv" in attributes)
    hashes = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in page.scripts]
    assert policy.startswith("default-src 'none'") and [one in policy for one in hashes] == [True, True]
    assert {str(run.path), f"</script>{HOSTILE} restarted", "loss", "Steps a second"} <= set(page.texts)
    differing = page.texts[page.texts.index("Settings that differ") : page.texts.index("All settings")]
    assert [text for text in differing if text.startswith("learner.")] == ["learner.batch_size", "learner.init_from"]
    assert f"</script>{HOSTILE}" in differing
    tip = page.traces("loss", "line")[0]["hovertemplate"]
    assert "&lt;script&gt;alert(1)&lt;x&gt; \"é' &#37;{y}" in tip


def test_every_stored_run_is_drawn(tmp_path):
    runs = shutil.copytree(ROOT / "tests/fixtures", tmp_path / "runs")
    page = Page(write_report([runs]))
    scored = {trace["meta"]["group"] for title in page.charts for trace in page.traces(title, "line")}
    assert len(scored) == len(list(runs.glob("*/metrics.jsonl")))
    assert page.traces("Elo", "band") and page.traces("Evaluation return", "line")


def test_a_report_follows_no_link_of_a_run_to_the_readers_files(tmp_path):
    run = recorded(tmp_path / "run", [1, 2], {})
    Image.new("RGB", (1, 1)).save(own := tmp_path / "own.gif")
    run.episode.symlink_to(own)
    assert "No episode was recorded" in write_report([run.path]).read_text()
    (run.path / ".report.html.partial").symlink_to(own)
    with pytest.raises(OSError, match="symbolic"):
        write_report([run.path])
    assert own.read_bytes().startswith(b"GIF")
