"""`repertory fit` as the supervisor sees it: a serial run whose only roles are one replay server and a `Fitter`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from deploy.backend import RoleSpec
from deploy.role_kinds import REPLAY, RoleId
from deploy.roles import RoleFactory
from deploy.shards import prepare_replay
from deploy.supervisor import Supervisor
from learner.fit import Fit, Fitter
from protocol.errors import InputError
from protocol.messages import Scale
from protocol.process.role import Role, RoleContext
from protocol.settings import StopSettings
from protocol.transport.listener import Call
from replay_server.shards.joining import join_shards


@dataclass(frozen=True, kw_only=True)
class _FitRoles(RoleFactory):
    fit: Fit

    @property
    def shards(self) -> list[RoleId]:
        return [REPLAY]

    @property
    def scorer(self) -> None:
        return None

    def role(
        self, role: RoleId, role_context: RoleContext, final: bool = False, host: str = ""
    ) -> tuple[RoleSpec, Callable[[], Role]]:
        spec, make = super().role(role, role_context)
        return spec, partial(Fitter, self.experiment, role_context, self.fit) if role.kind == "learner" else make


class FitSupervisor(Supervisor):
    """The run's settings for actors, evaluation and its budget are stored for a resume, and do not apply here."""

    def __init__(self, fit: Fit, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._fit = fit
        self._run = replace(self._run, evaluation=replace(self._run.evaluation, episodes=0), stop=StopSettings())
        self._status.actors_wanted = 0

    def _role_factory(self, host: str, gpus: int) -> RoleFactory:
        sweeps = {
            name: replace(spec, order="sweep", min_size=1, samples_per_insert=0)
            for name, spec in self._experiment.tables().items()
        }
        join_shards(self._folder.replay, sweeps)
        access = prepare_replay(self._folder.path, sweeps, 1, host, supervisor=self._listener.address)
        return _FitRoles(self._experiment, sweeps, access, gpus, serial=True, profiled=False, fit=self._fit)

    def _progress(self) -> float:
        return self._fit.epochs_done / self._fit.epochs

    def _why_finished(self, seconds: float) -> str:
        return f"{self._fit.epochs} epochs are done"

    def _scale(self, call: Call, request: Scale) -> None:
        raise InputError("a fit has no actors")
