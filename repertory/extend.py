"""The public names for writing your own algorithm. docs/extending.md explains them."""

from actors.environments.feedback import LastActionAndReward
from actors.environments.spaces.sets import word_numbers
from protocol.errors import InputError
from protocol.interfaces.algorithm import Algorithm, Reanalysis
from protocol.interfaces.choices import Choice, Memory, Trials
from protocol.interfaces.clock import Clock
from protocol.interfaces.graphs import Graph, Port, seen_ports
from protocol.interfaces.inputs import Input, legal_input, network_input, tensors_of
from protocol.interfaces.job import Add, Columns, Context, Job, Loss, Outcome, Read, Update, ValidatingJob, Write
from protocol.interfaces.policy import Decision, Explore, Opponents, Policy, Prediction
from protocol.interfaces.task import Cut, Situation, Task
from protocol.interfaces.tensor_policy import Noise, Output, TensorPolicy
from protocol.settings import Schedule, Section, Settings
from protocol.tables import Batch, Chunks, Field, TableSpec, Window
from repertory.algorithms.exploration import HeldNoise, exploration_choices, held_noise_steps
from repertory.algorithms.goals import Hindsight, hindsight_choices, hindsight_goals
from repertory.algorithms.loss_job import LossJob
from repertory.estimators.targets import n_step
from repertory.networks.actor_critic import ActorCritic, ActorCriticPolicy, episode_starts
from repertory.networks.adaptation import Horizon, Novelty
from repertory.networks.bodies import BodySettings, NormalizedBodySettings, full_precision
from repertory.networks.distributions import ActionDistribution
from repertory.networks.heads import ActionHead
from repertory.networks.lstm import unroll_lstm
from repertory.networks.normalizers import statistics_due
from repertory.networks.optimizers import Adam, Muon
from repertory.networks.popart import PopArt
from repertory.networks.stacking import stacked
from repertory.networks.statistics import Moments
from repertory.networks.target import follow, frozen_copy

__all__ = [
    "ActionDistribution",
    "ActionHead",
    "ActorCritic",
    "ActorCriticPolicy",
    "Adam",
    "Add",
    "Algorithm",
    "Batch",
    "BodySettings",
    "Choice",
    "Chunks",
    "Clock",
    "Columns",
    "Context",
    "Cut",
    "Decision",
    "Explore",
    "Field",
    "Graph",
    "HeldNoise",
    "Hindsight",
    "Horizon",
    "Input",
    "InputError",
    "Job",
    "LastActionAndReward",
    "Loss",
    "LossJob",
    "Memory",
    "Moments",
    "Muon",
    "Noise",
    "NormalizedBodySettings",
    "Novelty",
    "Opponents",
    "Outcome",
    "Output",
    "Policy",
    "PopArt",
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
    "TensorPolicy",
    "Trials",
    "Update",
    "ValidatingJob",
    "Window",
    "Write",
    "episode_starts",
    "exploration_choices",
    "follow",
    "frozen_copy",
    "full_precision",
    "held_noise_steps",
    "hindsight_choices",
    "hindsight_goals",
    "legal_input",
    "n_step",
    "network_input",
    "seen_ports",
    "stacked",
    "statistics_due",
    "tensors_of",
    "unroll_lstm",
    "word_numbers",
]
