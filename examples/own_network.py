"""A network of your own, under DQN's or IMPALA's heads. From this folder:

repertory train dqn-cartpole --set algorithm.body=own_network:Gated --set algorithm.hidden=[] --out runs/gated
"""

import math

from torch import nn
from torch.nn import functional


class Gated(nn.Module):
    """Maps float frames [batch, *shape] to features [batch, 128]. `shape` is (history, *frame shape)."""

    def __init__(self, shape):
        super().__init__()
        self.first, self.second = nn.Linear(math.prod(shape), 128), nn.Linear(128, 256)

    def forward(self, frames):
        hidden = functional.layer_norm(self.first(frames.flatten(1)), (128,)).relu()
        return functional.glu(self.second(hidden))
