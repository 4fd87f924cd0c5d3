"""Noisy layers with factorised Gaussian noise (Fortunato et al., 2018, section 3)."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class NoisyLinear(nn.Linear):
    """A dense layer that draws new weight noise on every call. With `noisy` off it uses the mean weights."""

    def __init__(self, inputs: int, outputs: int, sigma: float) -> None:
        super().__init__(inputs, outputs)
        self.noisy = True
        self.weight_sigma = nn.Parameter(torch.full_like(self.weight, sigma / inputs**0.5))
        self.bias_sigma = nn.Parameter(torch.full_like(self.bias, sigma / inputs**0.5))

    def forward(self, input: Tensor) -> Tensor:
        if not self.noisy:
            return super().forward(input)
        noise = torch.randn(self.in_features + self.out_features, device=input.device)
        noise = noise.sign() * noise.abs().sqrt()
        input_noise, output_noise = noise.split([self.in_features, self.out_features])
        weight = torch.addcmul(self.weight, self.weight_sigma, output_noise[:, None] * input_noise)
        return functional.linear(input, weight, torch.addcmul(self.bias, self.bias_sigma, output_noise))


def set_noise(network: nn.Module, noisy: bool) -> None:
    """Turn the noise of all the noisy layers in `network` on or off."""
    for module in network.modules():
        if isinstance(module, NoisyLinear):
            module.noisy = noisy
