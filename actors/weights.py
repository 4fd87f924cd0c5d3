"""Keeps a role's copy of the networks up to date with the weights that the learner publishes."""

import safetensors.torch
import torch

from protocol.formats.checkpoint import load_into
from protocol.interfaces.experiment import Experiment
from protocol.messages import WeightsInfo
from protocol.transport.client import ReplayClient
from protocol.transport.packing import Array
from protocol.transport.weights import Download


class WeightsClient:
    """Fetches weights from the replay server, and loads them into `networks` in place."""

    def __init__(self, experiment: Experiment, replay: ReplayClient, device: torch.device) -> None:
        # In evaluation mode, so that acting changes no BatchNorm buffer.
        self.networks = experiment.networks().to(device).eval().requires_grad_(False)
        self.info = WeightsInfo()  # its version is 0 until the first weights arrive
        self._replay = replay
        self._download: Download | None = None

    @property
    def loaded(self) -> bool:
        """Whether any of the learner's weights have arrived. Until then the networks hold random ones."""
        return self.info.version > 0

    @property
    def asking(self) -> bool:
        """Whether a request for weights is still unanswered."""
        return self._download is not None and not self._download.done

    def ask(self) -> None:
        """Request newer weights without blocking. They are loaded during a later poll of the replay client."""
        if not self.asking:
            self._download = Download(self._replay.channel, self.info.version, self._load)

    def _load(self, info: WeightsInfo, parts: list[Array]) -> None:
        data = b"".join(part.data for part in parts)
        load_into(self.networks, safetensors.torch.load(data), f"weights version {info.version}")
        self.info = info
