"""Convolutions in 8-bit integers, against torch's float32."""

import numpy as np
import pytest
import torch
from exporters import EXPORTERS, use_exporter
from torch import nn

from protocol.tables import Field
from repertory.networks.inference import Inference
from repertory.networks.policy_value import ResNet
from repertory.networks.quantization import CALIBRATION_BATCHES, CALIBRATION_INPUTS

FRAME = Field("bool", (5, 6, 4))
BOARDS = np.random.default_rng(0).random((200, *FRAME.shape)) < 0.4


class Unusual(nn.Module):
    """Convolutions without a bias, with groups and strides, read twice, before a BatchNorm, and as an output."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(4, 8, 3, padding=1, bias=False)
        self.grouped = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=2)
        self.norm = nn.BatchNorm2d(8)
        self.strided = nn.Conv2d(8, 3, 2, stride=2)

    def forward(self, frames):
        first = self.first(frames.float().permute(0, 3, 1, 2))
        summed = first + self.grouped(first.relu())
        return self.strided(self.norm(summed).tanh()), summed.relu().mean((1, 2, 3))


def resnet():
    return ResNet(FRAME, 31, blocks=2, width=16)


def load_random_weights(network, size=0.1):
    network.load_state_dict({name: size * torch.randn_like(p) for name, p in network.named_parameters()}, strict=False)


def calibrated(network, inputs=BOARDS):
    inference = Inference(network.eval().requires_grad_(False), quantize=True)
    for row in range(CALIBRATION_INPUTS):
        inference(inputs[row : row + 1])
    return inference


def error(inference, network, inputs=BOARDS):
    """The largest RMS error of any output, as a share of that output's RMS."""
    pairs = zip(inference(inputs), network(torch.from_numpy(inputs)), strict=True)
    return max(np.linalg.norm(ours - exact.numpy()) / np.linalg.norm(exact) for ours, exact in pairs)


@EXPORTERS
@pytest.mark.parametrize("build", [resnet, Unusual])
def test_outputs_are_rounded_but_close_and_follow_new_weights(build, exporter, monkeypatch):
    use_exporter(exporter, monkeypatch)
    torch.manual_seed(0)
    network = build()
    inference = calibrated(network)
    for size in (0.03, 0.1):
        load_random_weights(network, size)
        assert 1e-4 < error(inference, network) < 0.05


def test_an_untrained_network_whose_blocks_are_all_zeros_is_close_too():
    torch.manual_seed(0)
    network = resnet()
    assert error(calibrated(network), network) < 0.02


def test_a_large_bias_survives_beside_weights_of_zero():
    network = nn.Conv2d(5, 2, 1)
    network.load_state_dict({"weight": torch.zeros(2, 5, 1, 1), "bias": torch.tensor([50.0, -20.0])})
    inputs = np.zeros((200, 5, 1, 1), np.float32)
    assert np.ravel(calibrated(network, inputs)(inputs[:1])) == pytest.approx([50, -20], abs=0.5)


def test_ranges_follow_the_inputs_even_if_the_weights_never_change():
    torch.manual_seed(0)
    network = Unusual()
    inference = calibrated(network, np.zeros_like(BOARDS))
    assert error(inference, network) > 0.3
    for _ in range(CALIBRATION_BATCHES):
        inference(BOARDS[:7])
    assert error(inference, network) < 0.1
