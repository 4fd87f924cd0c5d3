import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from harness import small_algorithm

from protocol.interfaces.job import Read
from repertory.algorithms.loss_job import LossJob
from repertory.networks.bodies import BodySettings
from repertory.networks.optimizers import Adam, Muon, orthogonalize


def reference(matrix):
    """Muon's polynomial, applied to the singular values themselves."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("shape", [(4, 9), (9, 4), (1, 5)])
def test_orthogonalizing_changes_the_singular_values_only(shape):
    matrix = np.random.default_rng(0).normal(size=shape)
    np.testing.assert_allclose(orthogonalize(torch.tensor(matrix)), reference(matrix), atol=1e-9)


def test_a_muon_step_decays_the_matrix_and_follows_the_momentum():
    first, second = np.random.default_rng(0).normal(size=(2, 4, 25))
    matrix = torch.nn.Parameter(torch.ones(4, 25))
    optimizer = Muon([matrix], scale=2, weight_decay=1)
    for rate, gradient in ((0.0, first), (0.5, second)):
        optimizer.param_groups[0]["lr"], matrix.grad = rate, torch.tensor(gradient).float()
        optimizer.step()
    np.testing.assert_allclose(matrix.detach(), 0.5 - reference(0.9 * first + second), atol=0.06)


def test_a_zero_gradient_moves_nothing():
    assert not orthogonalize(torch.zeros(3, 5)).any()


def test_adam_takes_torchs_steps_and_continues_from_its_state():
    torch.manual_seed(0)
    ours = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    theirs = copy.deepcopy(ours)
    adam, reference = Adam(ours.parameters(), 1e-3), torch.optim.Adam(theirs.parameters(), 0.1, eps=1e-3)
    for step in range(6):
        if step == 3:
            adam = Adam(ours.parameters(), 1e-3)
            adam.load_state_dict(copy.deepcopy(reference.state_dict()))
        adam.param_groups[0]["lr"], images = 0.1, torch.randn(2, 3, 4, 4)
        for network, optimizer in ((ours, adam), (theirs, reference)):
            network.zero_grad()
            network(images).square().mean().backward()
            optimizer.step()
    for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert torch.allclose(one, other, atol=1e-5)


@pytest.mark.slow
def test_stepping_saving_and_loading_do_not_import_torchs_compiler():
    script = """
import sys, torch
from repertory.networks.optimizers import optimizers_for
layer = torch.nn.Linear(2, 2)
layer(torch.ones(2)).sum().backward()
for optimizer in optimizers_for(layer, [layer.weight], muon=1).values():
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
print("torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


@pytest.mark.parametrize(("convolutions", "axes"), [(False, [2]), (True, [2, 4])])
def test_a_loss_job_gives_muon_the_convolutions_if_the_settings_say_so(convolutions, axes):
    settings = BodySettings(convolutions=((4, 3, 1), (6, 3, 1)), hidden=(8,), muon=1, muon_convolutions=convolutions)
    network = torch.nn.Sequential(settings.body_for(small_algorithm({"env.id": "games:Noise-v0"}).task))
    job = LossJob(network, Read("steps", 1), lambda data, context: 0)
    assert [weight.ndim for weight in job.state["muon"].param_groups[0]["params"]] == axes
