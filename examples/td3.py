"""A fast algorithm of your own: TD3 (Fujimoto et al., 2018), written as tensor functions. From this folder:

repertory check td3.toml
repertory train td3.toml --out runs/td3
"""

from typing import ClassVar

import torch
from torch import nn

from repertory.extend import (
    Algorithm,
    Cut,
    Loss,
    NormalizedBodySettings,
    Outcome,
    Output,
    Read,
    Schedule,
    TensorPolicy,
    Update,
    follow,
    frozen_copy,
    network_input,
    statistics_due,
)


class Settings(NormalizedBodySettings, frozen=True):
    gamma: float = 0.99
    exploration_noise: Schedule = Schedule(start=1.0, end=0.1, over=0.1)  # starts wide, in place of random steps
    target_noise: float = 0.2
    target_noise_clip: float = 0.5
    target_rate: float = 0.005
    policy_period: int = 2  # updates of the critics for each one of the actor and the targets


class Critic(nn.Module):
    """The value of an action. It joins the observation after the body, so that the body may take images."""

    def __init__(self, body, actions):
        super().__init__()
        self.body = body
        self.head = nn.Sequential(nn.Linear(body.features + actions, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, observation, action):
        return self.head(torch.cat([self.body(observation), action], 1))[:, 0]


class NoisyActor(TensorPolicy):
    def __init__(self, networks, scale):
        super().__init__()
        self.normalize, self.actor, self.scale = networks["observations"], networks["actor"], scale

    def forward(self, observation, legal, state, noise):
        action = self.actor(self.normalize(observation))
        if noise:
            action = (action + noise.clock.at(self.scale) * torch.randn_like(action)).clamp(-1, 1)
        return Output(action)


class TD3Job:
    def __init__(self, networks, task, settings, read):
        self.task, self.settings, self.reads = task, settings, {"steps": read}
        self.actor, self.observations, self.rewards = networks["actor"], networks["observations"], networks["rewards"]
        self.critics = nn.ModuleList(Critic(settings.body_for(task), task.actions) for _ in range(2))
        self.target_actor, self.target_critics = frozen_copy(self.actor), frozen_copy(self.critics)
        self.actor_update = Update(self.actor_loss, settings.optimizers(self.actor, self.actor[0], "actor-"))
        hidden = [layer for critic in self.critics for layer in critic.body]
        self.critic_update = Update(self.critic_loss, settings.optimizers(self.critics, hidden, "critic-"))
        self.state = {
            "critics": self.critics,
            "target_actor": self.target_actor,
            "target_critics": self.target_critics,
            **self.actor_update.optimizers,
            **self.critic_update.optimizers,
        }

    def critic_loss(self, data, clock):
        observation = self.observations(network_input(self.task, data))  # [batch, 2, history, *frame]
        now, following = observation[:, 0], observation[:, 1]
        noise = self.settings.target_noise * torch.randn_like(data["action"])
        smoothing = noise.clamp(-self.settings.target_noise_clip, self.settings.target_noise_clip)
        next_action = (self.target_actor(following) + smoothing).clamp(-1, 1)
        next_value = torch.minimum(*(critic(following, next_action) for critic in self.target_critics))
        target = self.rewards(data["reward"]) + self.settings.gamma * data["discount"] * next_value
        values = torch.stack([critic(now, data["action"]) for critic in self.critics])
        return Loss((values - target).square().mean(), {"mean_q": values.mean()})

    def actor_loss(self, data, clock):
        now = self.observations(network_input(self.task, data)[:, 0])
        return Loss(-self.critics[0](now, self.actor(now)).mean())

    def step(self, batches, context):
        data, settings = batches["steps"].data, self.settings
        if statistics_due(context):
            self.observations.update(network_input(self.task, data)[:, 0], context)
        self.rewards.update(data["reward"], data["discount"], data["last"], context)
        loss = context.apply(self.critic_update, data)
        if context.steps % settings.policy_period == 0:
            context.apply(self.actor_update, data)
            follow(self.target_actor, self.actor, settings.target_rate)
            follow(self.target_critics, self.critics, settings.target_rate)
        return Outcome({"critic_loss": loss.total, **loss.metrics})


class TD3(Algorithm):
    settings_type = Settings
    continuous = squashes_actions = True
    defaults: ClassVar = {"algorithm.normalize_observations": True, "algorithm.normalize_rewards": True}

    @property
    def cut(self):
        return Cut(length=25, before=self.task.history - 1, after=1)  # each item needs the next observation

    def networks(self):
        body = self.settings.body_for(self.task)
        return nn.ModuleDict(
            {
                "actor": nn.Sequential(body, nn.Linear(body.features, self.task.actions), nn.Tanh()),
                "observations": self.settings.observation_normalizer(self.task),
                "rewards": self.settings.reward_normalizer(self.settings.gamma),
            }
        )

    def tables(self):
        return {"steps": self.table(self.task.row_fields())}

    def tensor_policy(self, networks, exploring):
        return NoisyActor(networks, self.settings.exploration_noise)

    def jobs(self, networks):
        fields, windows = ["action", "reward", "discount", "last"], self.task.observation_windows((0, 1))
        read = Read("steps", self.run.learner.batch_size, fields, windows)
        return {"td3": TD3Job(networks, self.task, self.settings, read)}
