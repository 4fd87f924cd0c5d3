"""Choosing and placing devices. The GPUs are pretended: numbers given to Ray, or a torch that is told it has one."""

import json
import subprocess
import sys

import pytest
import torch
from harness import ENVIRONMENT, SMALL

from deploy import gpus
from deploy.backend import RoleSpec
from deploy.placement import LOCAL, Placement
from deploy.ray.places import Node, actor_request
from deploy.role_kinds import RoleId
from deploy.roles import check_devices
from protocol.devices import choose_device
from repertory import InputError
from repertory._launch.config import read_settings

CLUSTER, SERIAL = Placement(cluster="127.0.0.1:16000"), Placement(serial=True)
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020)."
NO_KERNELS = "CUDA error: no kernel image is available for execution on the device\nSearch for it in the manual."


def scenario(name, folder):
    subprocess.run([sys.executable, "-m", "pretend_gpus", name, folder], env=ENVIRONMENT, check=True)
    return json.loads((folder / "result.json").read_text())


@pytest.mark.slow
def test_each_learner_has_its_own_gpu_and_no_pending_actor_takes_the_share_of_a_killed_role(tmp_path):
    seen = scenario("shared_gpus", tmp_path)
    assert sorted(seen["before"][name] for name in ("learner", "learner-1")) == [["head", "0"], ["head", "1"]]
    assert seen["after"] == seen["before"]


@pytest.mark.slow
def test_actors_ask_for_the_gpus_that_their_own_hosts_have_as_those_come_and_go(tmp_path):
    assert scenario("unequal_hosts", tmp_path) == {
        "auto": ["plain", None],
        "waiting": "waiting for a host that takes actors and has a usable GPU, as actors.device is 'cuda'",
        "cuda": ["strong", "0"],
        "mixed": [["plain", None], ["strong", "0"]],
        "moved": ["plain", None],
    }


def test_an_actor_that_names_its_gpu_goes_only_to_hosts_that_have_it():
    nodes = [Node("head", 4, 0, False), Node("one", 1, 0, True), Node("two", 2, 0, True)]
    request = actor_request(RoleSpec(RoleId("actor"), gpus=0.1, any_host=True, device="cuda:1"), nodes)
    assert (request.gpus, request.labels["ray.io/node-id"]) == (0, "in(two)")


def checked(monkeypatch, found, changes, placement=LOCAL):
    """Run `check_devices` on a machine whose GPU survey gives `found`."""
    monkeypatch.setattr("deploy.roles.survey_gpus", lambda: gpus.Gpus(*found))
    return check_devices(read_settings("dqn-cartpole", SMALL | {"learner.device": "auto"} | changes), placement)


@pytest.mark.parametrize(
    ("usable", "changes", "placement", "message"),
    [
        (0, {"actors.device": "cuda"}, LOCAL, "actors.device is 'cuda', but .* finds 0 CUDA devices"),
        (0, {"actors.device": "cuda", "actors.serve_act": True}, CLUSTER, "actors.device is 'cuda'"),
        (0, {"learner.device": "cuda"}, CLUSTER, "learner.device is 'cuda'"),
        (1, {"learner.count": 2}, LOCAL, "2 learners need a GPU each"),
        (2, {"learner.count": 2, "learner.device": "cuda:1"}, LOCAL, "2 learners need a GPU each"),
        (1, {"actors.device": "auto", "actors.gpu_share": 0.6}, LOCAL, "no actor could start. Use at most 0.5,"),
    ],
)
def test_devices_that_a_role_could_never_get_are_refused(monkeypatch, usable, changes, placement, message):
    with pytest.raises(InputError, match=message):
        checked(monkeypatch, (usable, ""), changes, placement)


def test_a_head_without_a_gpu_accepts_cuda_for_the_actors_of_a_cluster(monkeypatch):
    assert checked(monkeypatch, (0, ""), {"actors.device": "cuda"}, CLUSTER) == []


def test_a_serial_run_needs_one_gpu_for_any_number_of_learners_and_warns_that_it_may_not_repeat(monkeypatch):
    (notice,) = checked(monkeypatch, (1, ""), {"learner.count": 2}, SERIAL)
    assert "may not give the same weights twice" in notice
    assert checked(monkeypatch, (0, ""), {}, SERIAL) == []


def test_the_log_names_a_gpu_that_is_present_but_unusable(monkeypatch):
    assert checked(monkeypatch, (0, "it is old"), {}) == [
        "Warning: learner.device 'auto' takes the CPU, because it is old"
    ]
    assert "only the GPUs before number 1" in checked(monkeypatch, (1, "it is old"), {})[0]


def pretend(monkeypatch, *errors):
    """One GPU for each error, which its first kernel raises. One without an error computes on the CPU."""
    real = torch.ones

    def ones(*shape, device):
        if error := errors[torch.device(device).index]:
            raise RuntimeError(error)
        return real(*shape)

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(errors))
    monkeypatch.setattr(torch, "ones", ones)


@pytest.mark.parametrize(("error", "cause"), [(OLD_DRIVER, "too old"), (NO_KERNELS, "no kernel image")])
def test_a_gpu_that_fails_its_trial_is_skipped_with_a_warning_or_refused_with_the_cure(
    monkeypatch, caplog, error, cause
):
    pretend(monkeypatch, error, None)
    assert choose_device("auto", "learner.device").type == "cpu"
    assert cause in caplog.text and "Update the NVIDIA driver, or install a torch" in caplog.text
    with pytest.raises(InputError, match=f"{cause}.*Update the NVIDIA driver"):
        choose_device("cuda", "learner.device")
    assert choose_device("cuda:1", "learner.device") == torch.device("cuda:1")


def test_a_gpu_that_is_only_full_counts_as_usable_and_the_count_ends_at_one_that_fails(monkeypatch):
    pretend(monkeypatch, None, "CUDA error: out of memory", NO_KERNELS, None)
    usable, fault = gpus.try_gpus()
    assert usable == 2 and fault.startswith("GPU 2 is present")


def test_a_gpu_is_noticed_by_a_torch_without_cuda_unless_it_is_hidden(monkeypatch, tmp_path):
    (tmp_path / "nvidia3").touch()
    monkeypatch.setattr("protocol.devices.DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert "Install a CUDA build" in gpus.try_gpus().fault
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpus.try_gpus() == (0, "")


@pytest.mark.slow
def test_the_survey_takes_its_answer_from_another_process(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(gpus, "gpus_present", lambda: 1)
    assert gpus.survey_gpus.__wrapped__() == (0, "")
