"""Any algorithm on several tasks at once, with shared layers and one update for all of them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from learner.members.joint import JointJob
from learner.members.member import Member
from protocol.errors import InputError
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.experiment import Experiment
from protocol.interfaces.job import Job
from protocol.interfaces.task_names import task_key
from protocol.settings import Section, Settings


class MultitaskExperiment(Experiment):
    """A run with a member for each task, whose networks share every layer that has the same shape in them."""

    def __init__(self, run: Settings, algorithms: Mapping[str, Algorithm[Section]]) -> None:
        for name, algorithm in algorithms.items():
            if algorithm.task.game:
                raise InputError(f"env.id lists the board game {name!r}, and only Gymnasium tasks can share a run")
        super().__init__(run, {name: Member(name, task_key(name), own) for name, own in algorithms.items()})
        self.mixed_precision = all(algorithm.mixed_precision for algorithm in algorithms.values())

    def networks(self) -> nn.ModuleDict:
        return SharedNetworks({task_key(name): member.networks() for name, member in self.algorithms.items()})

    def jobs(self, networks: nn.ModuleDict) -> Mapping[str, Job]:
        """Join the tasks' jobs of the same name, so that one update trains on all tasks."""
        by_name: dict[str, dict[str, Job]] = defaultdict(dict)
        for task, member in self.algorithms.items():
            for name, job in member.jobs(networks).items():
                by_name[name][task] = job
        return {name: JointJob(jobs) for name, jobs in by_name.items()}


class SharedNetworks(nn.ModuleDict):
    """The networks of every task, by task. Layers with the same name, type and shapes are one shared module.

    So a task has a layer of its own only where its observation or action space changes that layer's shape. The state
    dict holds a shared layer once, under the first task that has it.
    """

    def __init__(self, tasks: Mapping[str, nn.ModuleDict]) -> None:
        super().__init__(tasks)
        self._aliases: dict[str, str] = {}  # from a shared tensor's name in a later task to its name in the first
        first_with_signature: dict[object, tuple[str, nn.Module]] = {}
        for task, networks in tasks.items():
            for name, layer in list(networks.named_modules()):
                if getattr(layer, "per_task", False):  # such as a normaliser, whose statistics are one task's
                    continue
                if any(layer.children()) or not (tensors := layer.state_dict()):
                    continue  # only leaf modules that have tensors are shared
                signature = (name, type(layer), *(tensor.shape for tensor in tensors.values()))
                owner, shared = first_with_signature.setdefault(signature, (task, layer))
                if owner != task:
                    networks.set_submodule(name, shared)
                    self._aliases |= {f"{task}.{name}.{key}": f"{owner}.{name}.{key}" for key in tensors}

    def state_dict(self) -> dict[str, Tensor]:  # type: ignore[override]
        return {name: tensor for name, tensor in super().state_dict().items() if name not in self._aliases}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        aliases = {alias: state_dict[name] for alias, name in self._aliases.items() if name in state_dict}
        return super().load_state_dict({**state_dict, **aliases}, strict, assign)
