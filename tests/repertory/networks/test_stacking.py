"""Networks that run as one batch give what each gives alone."""

import pytest
import torch
from torch import nn

from repertory.extend import stacked


def test_stacked_networks_have_the_outputs_and_the_gradients_of_separate_ones():
    twins = nn.ModuleList(nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5), nn.ReLU(), nn.Linear(5, 2)) for _ in range(2))
    for parameter in twins.parameters():
        nn.init.normal_(parameter)
    inputs = torch.randn(2, 7, 3)
    both = stacked(twins, inputs), torch.stack([twin(own) for twin, own in zip(twins, inputs, strict=True)])
    torch.testing.assert_close(*both)
    gradients = (torch.autograd.grad(outputs.square().mean(), list(twins.parameters())) for outputs in both)
    torch.testing.assert_close(*gradients)


def test_a_layer_whose_weights_would_be_left_out_is_refused():
    with pytest.raises(TypeError, match="PReLU"):
        stacked([[nn.PReLU()], [nn.PReLU()]], torch.zeros(2, 1, 1))
