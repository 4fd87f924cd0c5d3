"""A copy of the networks that follows the learner's."""

import safetensors.torch
import torch

from protocol.experiment import Experiment
from protocol.formats.checkpoint import load_into
from protocol.messages import WeightsInfo
from protocol.transport.channel import Ticket
from protocol.transport.client import ReplayClient


class WeightsClient:
    def __init__(self, experiment: Experiment, replay: ReplayClient, device: torch.device) -> None:
        # In evaluation mode, so that acting changes no BatchNorm buffer.
        self.networks = experiment.networks().to(device).eval().requires_grad_(False)
        self.info = WeightsInfo()  # version 0 until the first have come
        self._replay = replay
        self._asked: Ticket | None = None

    @property
    def asking(self) -> bool:
        return self._asked is not None and self._asked.reply is None

    def ask(self) -> None:
        """For newer weights, without waiting. They are loaded while the client is polled."""
        if not self.asking:
            self._asked = self._replay.get_weights(self.info.version, self._load)

    def _load(self, info: WeightsInfo, data: bytes) -> None:
        load_into(self.networks, safetensors.torch.load(data), f"weights version {info.version}")
        self.info = info
