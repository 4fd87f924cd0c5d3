"""An algorithm of your own: soft Q-learning (Haarnoja et al., 2017), for discrete actions. From this folder:

repertory train own_algorithm.toml --out runs/soft-q
"""

import copy

import numpy as np
import torch
from torch import nn

from repertory.extend import Algorithm, BodySettings, Cut, Decision, Graph, LossJob, Read, Window, seen_ports


class Settings(BodySettings, frozen=True):
    gamma: float = 0.99
    temperature: float = 0.1
    target_period: int = 50


class SoftQ(Algorithm):
    settings_type = Settings

    @property
    def cut(self):
        return Cut(length=50, before=self.task.history - 1, after=1)  # each item needs the next observation

    def networks(self):
        body = self.settings.body_for(self.task)
        return nn.ModuleDict({"q": nn.Sequential(body, nn.Linear(body.features, self.task.actions))})

    def tables(self):
        return {"steps": self.table(self.task.row_fields())}

    def record(self, chunks):
        return {"steps": chunks}

    def policy(self, networks, explore):
        return Boltzmann(networks["q"], self.settings.temperature, explore)

    def jobs(self, networks):
        settings, online = self.settings, networks["q"]
        target = copy.deepcopy(online).requires_grad_(False)

        def loss(data, context):
            if context.updates % settings.target_period == 0:
                target.load_state_dict(online.state_dict())
            now, following = data["observation"].unbind(1)  # the window's offsets 0 and 1
            soft_value = settings.temperature * (target(following) / settings.temperature).logsumexp(1)
            taken = online(now).gather(1, data["action"].long()[:, None]).squeeze(1)
            return (data["reward"] + settings.gamma * data["discount"] * soft_value - taken).square().mean()

        windows = {"observation": Window(offsets=(0, 1), history=self.task.history)}
        read = Read("steps", self.run.learner.batch_size, ["action", "reward", "discount"], windows)
        return {"q": LossJob(online, read, loss, target=target)}

    def graphs(self, networks):
        """Only `repertory export` needs this."""
        return {
            "": Graph(lambda observation: [networks["q"](observation).argmax(1)], seen_ports(self.task), {"action": ""})
        }


class Boltzmann:
    """Samples from softmax(Q / temperature) by adding Gumbel noise, and is greedy in evaluation."""

    def __init__(self, network, temperature, explore):
        self.network, self.temperature, self.explore = network, temperature, explore

    def act(self, situation, progress):
        device = next(self.network.parameters()).device
        values = self.network(torch.from_numpy(situation.observation).to(device)).cpu().numpy()
        noise = self.temperature * self.explore.random.gumbel(size=values.shape) if self.explore else 0
        return Decision(np.argmax(values + noise, axis=1))
