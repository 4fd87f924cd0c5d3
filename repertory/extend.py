"""The public names for writing your own algorithm. docs/extending.md explains them."""

from protocol.algorithm import (
    Add,
    Algorithm,
    Context,
    Decision,
    Explore,
    Job,
    Opponents,
    Outcome,
    Policy,
    Prediction,
    Read,
    Reanalysis,
    Write,
)
from protocol.errors import InputError
from protocol.graphs import Graph, Port, seen_ports
from protocol.settings import Schedule, Section, Settings
from protocol.tables import Batch, Chunks, Field, TableSpec, Window
from protocol.task import Cut, Situation, Task
from repertory.algorithms.loss_job import LossJob
from repertory.estimators.targets import n_step
from repertory.networks.bodies import BodySettings, NormalizedBodySettings, full_precision
from repertory.networks.distributions import ActionDistribution
from repertory.networks.heads import ActionHead
from repertory.networks.inputs import Input, legal_input, network_input
from repertory.networks.lstm import unroll_lstm
from repertory.networks.normalizers import statistics_due
from repertory.networks.optimizers import Adam, Muon
from repertory.networks.statistics import Moments

__all__ = [
    "ActionDistribution",
    "ActionHead",
    "Adam",
    "Add",
    "Algorithm",
    "Batch",
    "BodySettings",
    "Chunks",
    "Context",
    "Cut",
    "Decision",
    "Explore",
    "Field",
    "Graph",
    "Input",
    "InputError",
    "Job",
    "LossJob",
    "Moments",
    "Muon",
    "NormalizedBodySettings",
    "Opponents",
    "Outcome",
    "Policy",
    "Port",
    "Prediction",
    "Read",
    "Reanalysis",
    "Schedule",
    "Section",
    "Settings",
    "Situation",
    "TableSpec",
    "Task",
    "Window",
    "Write",
    "full_precision",
    "legal_input",
    "n_step",
    "network_input",
    "seen_ports",
    "statistics_due",
    "unroll_lstm",
]
