"""Variants of DQN, named in settings as a user's own algorithm would be."""

from torch import nn

from repertory.algorithms.dqn import DQN


class Normalised(DQN):
    def networks(self):
        networks = super().networks()
        networks["q"].body.add_module("batch_norm", nn.BatchNorm1d(self.settings.hidden[-1]))
        return networks


class Diverging(DQN):
    """Its loss is NaN at update 30."""

    def jobs(self, networks):
        jobs = super().jobs(networks)
        job, step, terms = jobs["q"], jobs["q"].step, jobs["q"].terms

        def spoiled(data):
            per_item, values = terms(data)
            return {name: term * float("nan") for name, term in per_item.items()}, values

        def spoiling_step(batches, context):
            job.terms = spoiled if context.updates == 29 else terms
            return step(batches, context)

        job.step = spoiling_step
        return jobs


class Starved(DQN):
    """Has a second job, on a table that nothing feeds."""

    def tables(self):
        tables = super().tables()
        return tables | {"empty": tables["steps"]}

    def record(self, chunks):
        return {"steps": chunks}

    def jobs(self, networks):
        starved = super().jobs(networks)["q"]
        read = starved.reads["steps"]
        starved.reads = {"steps": type(read)("empty", read.count)}
        return {"starved": starved} | super().jobs(networks)
