"""The tutorial's own code blocks, run in order in an empty folder."""

import re
import subprocess
import sys

import pytest
from harness import ENVIRONMENT, ROOT, command, wait_for

from repertory._api.run import Run

BLOCK = re.compile(r"(?:this\s+as\s+`([\w.]+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)
INTERPRETERS = {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}


def words(text):
    """The words of some output, without the numbers, which differ from run to run."""
    return set(re.findall(r"[A-Za-z_]{3,}", text))


def trains_with_three_actors(run):
    status = run.status()
    return status["updates"] > 0 and len(status["actors"]) == 3 and status["bottleneck"]


@pytest.mark.slow
def test_the_tutorial_runs_and_prints_what_it_shows(tmp_path):
    printed = {}
    try:
        for file, language, text in BLOCK.findall((ROOT / "docs/tutorial.md").read_text()):
            if file:
                (tmp_path / file).write_text(text)
            elif language == "text":
                code, output = list(printed.items())[-1]
                # A status's advice, and the unit of a queue's size, depend on the machine's load.
                shown = re.sub(r"(?m)^(bottleneck|actors):.*|\b(vm|bytes)\b", "", text) if "status" in code else text
                assert words(shown) - words(output) == set(), output
            else:
                if "repertory status" in text:
                    wait_for(lambda: trains_with_three_actors(Run(tmp_path / "runs/big")))
                result = subprocess.run(
                    [*INTERPRETERS[language], text], cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True
                )
                assert (result.returncode, result.stderr) == (0, "")
                printed[text] = result.stdout
    finally:
        command("stop", tmp_path / "runs/big")
    score = re.search(r"mean return (\S+)", printed["repertory eval runs/seek\n"])[1]
    assert float(score) > 0.85, "the untrained policy scores below 0"
    assert (tmp_path / "runs/report.html").stat().st_size
