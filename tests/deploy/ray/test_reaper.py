import signal
import subprocess
import time

import psutil
import pytest

from deploy.ray.reaper import reaper


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_the_janitor_outlasts_a_signal_to_a_whole_job(tmp_path, number):
    (folder := tmp_path / "ray").mkdir()
    with reaper(folder) as adopt:
        (process,) = [child for child in psutil.Process().children() if str(folder) in arguments(child)]
        left = subprocess.Popen(["sleep", "30"])
        time.sleep(1)  # for its interpreter to start
        process.send_signal(number)
        time.sleep(0.1)
        adopt()
    assert left.wait(5) == -signal.SIGKILL
    assert not folder.exists()


def arguments(process):
    return [] if process.status() == psutil.STATUS_ZOMBIE else process.cmdline()
