"""Which roles a run has, and how each is built."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from actors.actor import Actor
from actors.evaluator import Evaluator
from actors.service import ActService
from deploy.crew import Post
from deploy.placement import Placement
from deploy.standalone import open_run_server
from learner.loop import Learner
from protocol.algorithm import Algorithm
from protocol.devices import choose_device
from protocol.errors import InputError
from protocol.role import Role, Seat
from protocol.settings import Section, Settings

# About what a process with torch takes. Actors that the machine has no room for stay pending.
ACTOR_BYTES = 400 * 10**6


@dataclass(frozen=True)
class Cast:
    algorithm: Algorithm[Section]
    address: str  # the replay server's
    act_address: str
    gpus: int
    serial: bool
    profiled: bool

    @property
    def learners(self) -> list[str]:
        """Ranks that take turns could not meet, so a serial run has one, which takes the whole batch."""
        return [
            "learner",
            *(f"learner-{rank}" for rank in range(1, 1 if self.serial else self.algorithm.run.learner.count)),
        ]

    def role(self, name: str, seat: Seat, final: bool = False) -> tuple[Post, Callable[[], Role]]:
        algorithm, run = self.algorithm, self.algorithm.run
        if name == "replay":  # from plain specs, so that its process never imports torch
            return Post(name), partial(open_run_server, algorithm.tables(), seat.folder, self.address, run.seed)
        if name == "evaluator":
            return Post(name, run.actors.threads, background=True, awaited=False), partial(
                Evaluator, algorithm, seat, final
            )
        learner_gpus, actor_gpus = gpu_requests(run, self.gpus)
        if name == "act":
            return Post(name, run.actors.threads, actor_gpus), partial(ActService, algorithm, seat, self.act_address)
        if name in self.learners:
            return Post(name, run.learner.threads, learner_gpus), partial(Learner, algorithm, seat, len(self.learners))
        post = Post(name, run.actors.threads, actor_gpus, ACTOR_BYTES, background=_paced(algorithm), roaming=True)
        return post, partial(Actor, algorithm, seat)


def _paced(algorithm: Algorithm[Section]) -> bool:
    """Whether the learner waits for the actors at times. One that never does would starve those that gave way to it."""
    return any(spec.order == "queue" or spec.samples_per_insert for spec in algorithm.tables().values())


def serves_act(algorithm: Algorithm[Section]) -> bool:
    actors, able = algorithm.run.actors, algorithm.stateless and not algorithm.task.game
    if actors.serve_act and not able:
        raise InputError("actors.serve_act needs a policy that neither searches nor remembers, and no board game")
    return able and (actors.serve_act or not actors.count)


def check_playable(algorithm: Algorithm[Section], actors: int) -> None:
    for task in (part.task for part in algorithm.parts().values()):
        if task.outside and (actors or algorithm.run.evaluation.episodes):
            raise InputError(
                f"only outside actors can play {task.name}: actors.count and evaluation.episodes must be 0"
            )


def check_devices(run: Settings, placement: Placement) -> list[str]:
    """Refuse devices that the roles could not get. Returns notices for the log."""
    device, gpus = choose_device(run.learner.device, "learner.device"), count_gpus()
    if device.type == "cuda" and run.learner.count > (gpus if device.index is None else 1):
        raise InputError(
            f"{run.learner.count} learners need a GPU each, from learner.device 'auto' or 'cuda', and there are {gpus}"
        )
    choose_device(run.actors.device, "actors.device")
    return []


def count_gpus() -> int:
    return torch.cuda.device_count()


def gpu_requests(run: Settings, gpus: int) -> tuple[float, float]:
    """What the learner and each actor ask Ray for. A role that names its GPU, as `cuda:N`, asks for none."""
    actor = run.actors.gpu_share if gpus and run.actors.device in ("auto", "cuda") else 0.0
    if not gpus or run.learner.device not in ("auto", "cuda"):
        return 0.0, actor
    return (0.5 if actor and gpus == run.learner.count else 1.0), actor
