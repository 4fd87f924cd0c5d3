"""Algorithms that a user might write, for the tests of the job contract."""

import numpy as np
import torch
from torch import nn

from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.graphs import Graph, seen_ports
from protocol.interfaces.job import Outcome
from protocol.interfaces.policy import Decision
from protocol.interfaces.task import Cut
from repertory.algorithms.loss_job import LossJob
from repertory.extend import Output, TensorPolicy, Update, frozen_copy
from repertory.networks.bodies import BodySettings
from repertory.networks.optimizers import Adam


class Settings(BodySettings, frozen=True):
    max_lag: int = 0


class Twice(Algorithm):
    """An actor-critic on unrolls. Its job owns the critic, and optimizes it and then the policy."""

    settings_type = Settings

    def __init__(self, settings, run, task):
        super().__init__(settings, run, task)
        self.max_lag = settings.max_lag if settings.max_lag >= 0 else None

    @property
    def cut(self):
        return Cut(4, after=1, unroll=True)

    def networks(self):
        body = self.settings.body_for(self.task)
        return nn.ModuleDict({"policy": nn.Sequential(body, nn.Linear(body.features, self.task.actions))})

    def tables(self):
        return {"unrolls": self.unroll_queue(self.task.row_fields())}

    def record(self, chunks):
        return {"unrolls": chunks}

    def policy(self, networks, explore):
        return Constant()

    def jobs(self, networks):
        return {"both": TwiceJob(networks["policy"], self.task.actions, self.unroll_read("unrolls"))}

    def graphs(self, networks):
        def act(observation):
            return [networks["policy"](observation).argmax(1)]

        return {"": Graph(act, seen_ports(self.task), {"action": ""})}


class Constant:
    def act(self, situation, progress):
        return Decision(np.zeros(len(situation.first), np.int64))


class TwiceJob:
    def __init__(self, policy, actions, read):
        self.policy = policy
        self.critic = nn.Linear(actions, 1)
        self.reads = {"unrolls": read}
        self.state = {
            "critic": self.critic,
            "critic-adam": Adam(self.critic.parameters(), learning_rate_scale=3),
            "policy-adam": Adam(policy.parameters()),
        }

    def step(self, batches, context):
        data = batches["unrolls"].data
        probabilities = self.policy(data["observation"][:, 0]).softmax(1)
        critic_loss = (self.critic(probabilities.detach()) - data["reward"][:, :1]).square().mean()
        context.optimize(critic_loss, self.state["critic-adam"])
        context.optimize(-self.critic(probabilities).mean(), self.state["policy-adam"])
        return Outcome({"critic_loss": critic_loss})


class OneLoss(Twice):
    def jobs(self, networks):
        def loss(data, context):
            return networks["policy"](data["observation"][:, 0]).square().mean()

        return {"policy": LossJob(networks["policy"], self.unroll_read("unrolls"), loss)}


class Careless(Twice):
    """Its job keeps a tensor on the CPU, and a statistic that it does not sum over the learners."""

    def jobs(self, networks):
        return {"both": CarelessJob(networks["policy"], self.task.actions, self.unroll_read("unrolls"))}


class CarelessJob(TwiceJob):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.critic.register_buffer("total", torch.zeros(4))

    def step(self, batches, context):
        self.critic.total += batches["unrolls"].data["observation"].sum((0, 1, 2)) * torch.ones(4)
        return super().step(batches, context)


def config_of(name):
    """A config, as the TOML text of a file."""
    lines = {"algorithm.name": f'"user_algorithms:{name}"', "algorithm.hidden": "[8]", "evaluation.episodes": 0}
    lines |= {"learner.batch_size": 8, "actors.environments": 4, "learner.device": '"cpu"', "replay.min_size": 1}
    return "\n".join(f"{key} = {value}" for key, value in lines.items())


class LosesItsOptimizer(Twice):
    def jobs(self, networks):
        jobs = super().jobs(networks)
        job, unlisted = jobs["both"], Adam(networks.parameters())
        job.step = lambda batches, context: context.optimize(job.policy[1].bias.sum(), unlisted)
        return jobs


class LosesItsTarget(Twice):
    def jobs(self, networks):
        jobs = super().jobs(networks)
        jobs["both"].target = frozen_copy(networks["policy"])
        return jobs


class GivesABareLoss(Twice):
    def jobs(self, networks):
        jobs = super().jobs(networks)
        job = jobs["both"]
        update = Update(lambda data, clock: job.policy[1].bias.sum(), {"adam": job.state["policy-adam"]})
        job.step = lambda batches, context: context.apply(update, batches["unrolls"].data)
        return jobs


class Forgetful(TensorPolicy):
    state_size = 3

    def forward(self, observation, legal, state, noise):
        return Output(observation[:, 0].argmax(1) % 2)


class Wide(TensorPolicy):
    def forward(self, observation, legal, state, noise):
        return Output(observation.argmax(2) % 2)


class ForgetsItsState(Twice):
    policy = Algorithm.policy

    def tensor_policy(self, networks, exploring):
        return Forgetful()


class GivesWideActions(ForgetsItsState):
    def tensor_policy(self, networks, exploring):
        return Wide()
