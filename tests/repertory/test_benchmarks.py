"""The benchmarks still fit the code that they measure."""

import importlib
import re
import subprocess
import sys

import pytest
from gpu import covered
from harness import ENVIRONMENT, ROOT
from scores import read_rows
from support.commands import set_flags

from repertory._launch.config import convert, parse_changes, read_settings
from repertory._launch.plugins import find_algorithm

BENCHMARKS = ROOT / "benchmarks"
SCRIPTS = sorted(path.relative_to(BENCHMARKS) for path in BENCHMARKS.rglob("*.py") if path.parent.name != "peers")


@pytest.mark.parametrize("script", SCRIPTS, ids=str)
def test_a_script_that_needs_no_peer_can_be_imported(script):
    module = importlib.import_module(".".join(script.with_suffix("").parts))
    assert module.__file__ == str(BENCHMARKS / script)


@pytest.mark.parametrize("name", read_rows())
def test_a_row_of_scores_has_valid_settings_and_measures(name):
    row = read_rows()[name]
    assert parse_changes(flag.removeprefix("--set=") for flag in set_flags(row.changes())) == row.changes()
    settings = read_settings(row.preset, row.changes())
    algorithm = dict(settings.algorithm)
    convert(algorithm, find_algorithm(algorithm.pop("name")).settings_type)
    assert settings.stop.minutes or settings.stop.steps or settings.stop.updates
    assert row.bound_measures({"positions": "positions.csv"})


def test_overlapping_kernels_count_once_towards_the_busy_time():
    assert covered([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5


@pytest.mark.slow
def test_the_gpu_benchmark_reports_a_learners_rate_and_idle_share_on_any_device():
    command = [sys.executable, BENCHMARKS / "gpu.py", "--brief", "--only", "ResNet"]
    printed = subprocess.check_output(command, env=ENVIRONMENT, text=True)
    assert re.search(r"ResNet 2 x 32: [\d,.]+ updates/s of 8 items, (cpu|cuda) idle \d+%", printed), printed
