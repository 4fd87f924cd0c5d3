"""The public names for writing your own algorithm. docs/extending.md explains them."""

from protocol.algorithm import Algorithm, Context, Decision, Explore, Outcome, Read, Write
from protocol.graphs import Graph, Port, seen_ports
from protocol.settings import Schedule, Section
from protocol.tables import Batch, Chunks, Field, Window
from protocol.task import Cut, Situation
from repertory.algorithms.loss_job import LossJob
from repertory.networks.bodies import BodySettings

__all__ = [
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
    "LossJob",
    "Outcome",
    "Port",
    "Read",
    "Schedule",
    "Section",
    "Situation",
    "Window",
    "Write",
    "seen_ports",
]
