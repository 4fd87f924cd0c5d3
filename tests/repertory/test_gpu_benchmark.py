"""benchmarks/gpu.py works, on the CPU where there is no GPU."""

import re
import subprocess
import sys

import pytest
from gpu import covered
from harness import ENVIRONMENT, ROOT


def test_overlapping_kernels_count_once_towards_the_busy_time():
    assert covered([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5


@pytest.mark.slow
def test_the_gpu_benchmark_reports_a_learners_rate_and_idle_share_on_any_device():
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--brief", "--only", "ResNet"]
    printed = subprocess.check_output(command, env=ENVIRONMENT, text=True)
    assert re.search(r"ResNet 2 x 32: [\d,.]+ updates/s of 8 items, (cpu|cuda) idle \d+%", printed), printed
