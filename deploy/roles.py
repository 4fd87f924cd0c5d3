"""Which roles a run has, and how each is built."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from actors.actor import Actor
from actors.evaluation.evaluator import Evaluator
from actors.inference_server import InferenceServer
from deploy.backend import RoleSpec
from deploy.gpus import survey_gpus
from deploy.placement import Placement
from deploy.standalone import open_run_server
from learner.loop import Learner
from protocol.devices import cpu_instead, no_such_gpu
from protocol.errors import InputError
from protocol.experiment import Experiment
from protocol.role import Role, RoleContext
from protocol.settings import Settings

# About what a process with torch takes. Actors that the machine has no room for stay pending.
ACTOR_BYTES = 400 * 10**6
# Of a GPU that actors use too. Each of several learners asks for over half, or Ray would put two on one GPU.
LEARNER_SHARE, RANK_SHARE = 0.5, 0.51
# With these settings Ray chooses the GPU. A role that names its own, as `cuda:N`, asks Ray for none.
ANY_GPU = ("auto", "cuda")


@dataclass(frozen=True)
class RoleFactory:
    experiment: Experiment
    address: str  # the replay server's
    act_address: str
    gpus: int  # usable, on this machine
    serial: bool
    profiled: bool

    @property
    def learners(self) -> list[str]:
        """Ranks that take turns could not meet, so a serial run has one, which takes the whole batch."""
        return [
            "learner",
            *(f"learner-{rank}" for rank in range(1, 1 if self.serial else self.experiment.run.learner.count)),
        ]

    def role(self, name: str, role_context: RoleContext, final: bool = False) -> tuple[RoleSpec, Callable[[], Role]]:
        experiment, run = self.experiment, self.experiment.run
        if name == "replay":  # from plain specs, so that its process never imports torch
            return RoleSpec(name), partial(
                open_run_server, experiment.tables(), role_context.folder, self.address, run.seed
            )
        if name == "evaluator":
            return RoleSpec(name, run.actors.threads, background=True, awaited=False), partial(
                Evaluator, experiment, role_context, final
            )
        learner_gpus, act_gpus = gpu_requests(run, self.gpus)
        if name == "act":
            return RoleSpec(name, run.actors.threads, act_gpus), partial(
                InferenceServer, experiment, role_context, self.act_address
            )
        if name in self.learners:
            return RoleSpec(name, run.learner.threads, learner_gpus), partial(
                Learner, experiment, role_context, len(self.learners)
            )
        spec = RoleSpec(
            name,
            run.actors.threads,
            run.actors.gpu_share,
            ACTOR_BYTES,
            background=_paced(experiment),
            roaming=True,
            device=run.actors.device,
        )
        return spec, partial(Actor, experiment, role_context)


def _paced(experiment: Experiment) -> bool:
    """Whether the learner waits for the actors at times. One that never does would starve those that gave way to it."""
    return any(spec.order == "queue" or spec.samples_per_insert for spec in experiment.tables().values())


def serves_act(experiment: Experiment) -> bool:
    actors = experiment.run.actors
    able = all(algorithm.stateless and not algorithm.task.game for algorithm in experiment.algorithms.values())
    if actors.serve_act and not able:
        raise InputError("actors.serve_act needs a policy that neither searches nor remembers, and no board game")
    return able and (actors.serve_act or not actors.count)


def check_playable(experiment: Experiment, actors: int) -> None:
    for task in experiment.tasks:
        if task.outside and (actors or experiment.run.evaluation.episodes):
            raise InputError(
                f"only outside actors can play {task.name}: actors.count and evaluation.episodes must be 0"
            )


def check_devices(run: Settings, placement: Placement) -> list[str]:
    """Refuse devices that the roles could not get. Returns notices for the log."""
    devices = {"learner.device": run.learner.device}
    if not placement.cluster or run.actors.serve_act:  # a cluster's actors use the GPUs of their own hosts
        devices["actors.device"] = run.actors.device
    devices = {setting: name for setting, name in devices.items() if name != "cpu"}
    if not devices:
        return []
    gpus, fault = survey_gpus()
    for setting, name in devices.items():
        if name != "auto" and int(name.partition(":")[2] or 0) >= gpus:
            raise no_such_gpu(name, setting, gpus, fault)
    if not gpus:
        return [cpu_instead(setting, fault) for setting in devices] if fault else []
    notices = [f"Warning: only the GPUs before number {gpus} are used, because {fault}"] if fault else []
    if placement.serial:
        return [*notices, "GPU kernels are not deterministic, so this seed may not give the same weights twice"]
    _check_shares(run, gpus, actors_here="actors.device" in devices)
    return notices


def _check_shares(run: Settings, gpus: int, actors_here: bool) -> None:
    learners = run.learner.count
    if run.learner.device != "cpu" and learners > (gpus if run.learner.device in ANY_GPU else 1):
        raise InputError(
            f"{learners} learners need a GPU each, from learner.device 'auto' or 'cuda', and there are {gpus}"
        )
    learner, actor = gpu_requests(run, gpus)
    if actors_here and gpus == learners and learner + actor > 1:
        raise InputError(
            f"actors.gpu_share is {actor:g}, but a learner takes {learner:g} of each GPU, so no actor could start. "
            f"Use at most {1 - learner:g}, or set actors.device to 'cpu'"
        )


def count_gpus() -> int:
    return survey_gpus().usable


def gpu_requests(run: Settings, gpus: int) -> tuple[float, float]:
    """What a learner, and a role that acts on this machine, ask Ray for."""
    actor = run.actors.gpu_share if gpus and run.actors.device in ANY_GPU else 0.0
    if not gpus or run.learner.device not in ANY_GPU:
        return 0.0, actor
    if not actor or gpus > run.learner.count:
        return 1.0, actor
    return (LEARNER_SHARE if run.learner.count == 1 else RANK_SHARE), actor
