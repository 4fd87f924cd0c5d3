"""The patches on Ray's private API."""

import os
import subprocess
import sys
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest

from deploy.ray.setup import _current_folder, patch_ray
from deploy.ray.worker import ProcessEnvironment
from protocol.errors import RunError

HELPERS = ["start_api_server", "start_monitor", "start_log_monitor"]
TARGETS = ["worker._worker_logs_enabled", "node", *(f"node.Node.{helper}" for helper in HELPERS)]
RENAMED_IN_REAL_RAY = """
import ray
from deploy.ray.setup import patch_ray
patch_ray(ray)
print(ray._private.worker._worker_logs_enabled, ray._private.node.Node.start_monitor(None))
del ray._private.node.Node.start_monitor
patch_ray(ray)
"""


@pytest.mark.parametrize("target", TARGETS)
def test_a_patch_whose_target_is_gone_fails_and_names_it(target):
    node = SimpleNamespace(Node=SimpleNamespace(**dict.fromkeys(HELPERS, print)))
    private = SimpleNamespace(worker=SimpleNamespace(_worker_logs_enabled=True), node=node)
    ray = SimpleNamespace(__version__="9.0", _private=private)
    owner, _, name = f"_private.{target}".rpartition(".")
    delattr(attrgetter(owner)(ray), name)
    with pytest.raises(RunError, match=f"Ray 9.0 has no ray._private.{target}"):
        patch_ray(ray)


@pytest.mark.slow
def test_the_installed_ray_has_every_target_and_is_refused_without_one():
    result = subprocess.run([sys.executable, "-c", RENAMED_IN_REAL_RAY], capture_output=True, text=True)
    assert result.stdout == "False None\n", result.stderr
    assert "has no ray._private.node.Node.start_monitor" in result.stderr


def test_a_process_in_a_folder_that_it_may_not_enter_can_start_ray_and_its_roles(tmp_path, monkeypatch):
    """As under `docker run --user`. Root may enter any folder, so the refusal is pretended."""
    closed = tmp_path / "closed"
    closed.mkdir()
    monkeypatch.chdir(closed)
    chdir = os.chdir

    def refusing(path):
        if Path(path) == closed:
            raise PermissionError(path)
        chdir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "chdir", refusing)
        with _current_folder(tmp_path):
            assert Path.cwd() == tmp_path
        assert ProcessEnvironment.capture("node").folder == "/"
