import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from harness import wait_for

from deploy.ray.reaper import reaper


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_the_reaper_outlasts_a_signal_to_a_whole_job(tmp_path, number):
    (folder := tmp_path / "ray").mkdir()
    with reaper(folder) as adopt:
        (process,) = [child for child in psutil.Process().children() if str(folder) in arguments(child)]
        left = subprocess.Popen(["sleep", "30"])
        wait_for(lambda: has_set_its_handlers(process))
        process.send_signal(number)
        adopt()
    assert left.wait(5) == -signal.SIGKILL
    assert not folder.exists()


def has_set_its_handlers(process):
    """Whether its interpreter has started and ignores the three signals."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    ignored = int(status["SigIgn"], 16)
    return all(ignored >> (number - 1) & 1 for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP))


def arguments(process):
    return [] if process.status() == psutil.STATUS_ZOMBIE else process.cmdline()
