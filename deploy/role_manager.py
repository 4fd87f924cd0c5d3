"""Keeps a run's roles going: starts them, starts again those that fail, and knows when to give up."""

import time
from collections import Counter
from dataclasses import replace

from deploy.backend import Backend, Ended
from deploy.profiling import save_profile
from deploy.roles import RoleFactory
from protocol.errors import InputError, RunError
from protocol.formats.run_folder import RunStatus
from protocol.role import RoleContext

# A run fails when one role fails this often in a row, each time before it has worked this long.
# A learner that raises gets longer, as it goes back to a checkpoint and may meet the same fault each time.
MAX_ERRORS, MAX_DEATHS = 3, 8
HEALTHY_SECONDS, HEALTHY_LEARNER_SECONDS = 10.0, 120.0
# An actor that has once been healthy gets this many times the tries, since its environment fails only now and then.
PROVEN_ACTOR_TRIES = 4
# What a role gets for closing, before its process is ended.
CLOSING_SECONDS = {"learner": 60.0, "replay": 5.0, "evaluator": 3.0, "actor": 5.0, "act": 3.0}
# An actor that leaves a live run may have to wait out a restart of the server with its last chunks.
LEAVING_SECONDS = 120.0


class RoleManager:
    def __init__(self, backend: Backend, factory: RoleFactory, role_context: RoleContext, status: RunStatus) -> None:
        self.running: set[str] = set()
        self.closing: dict[str, float] = {}  # each one's deadline
        self._backend, self._factory, self._role_context, self._status = backend, factory, role_context, status
        self._incarnations: Counter[str] = Counter()
        self._strikes: Counter[tuple[str, bool]] = Counter()
        self._final: set[str] = set()
        self._proven: set[str] = set()

    def start(self, name: str, final: bool = False) -> None:
        if final:
            self._final.add(name)
        slot = int(name.partition("-")[2] or 0)
        role_context = replace(
            self._role_context, slot=slot, incarnation=(self._role_context.incarnation[0], self._incarnations[name])
        )
        self._incarnations[name] += 1
        spec, make = self._factory.role(name, role_context, name in self._final)
        self._backend.start(replace(spec, profiled=self._factory.profiled), make)
        self.running.add(name)

    def stop(self, name: str, seconds: float | None = None) -> None:
        """For one that is closing already, it can only bring the deadline forward."""
        deadline = time.monotonic() + (seconds or CLOSING_SECONDS[name.partition("-")[0]])
        if name in self.running:
            self.running.remove(name)
            self.closing[name] = deadline
            self._backend.stop(name)
        elif name in self.closing:
            self.closing[name] = min(self.closing[name], deadline)

    def scale(self, actors: int) -> None:
        """A slot that is still closing starts on a later call."""
        wanted = [f"actor-{slot}" for slot in range(actors)]
        for name in sorted(self.running.difference(wanted)):
            if name.startswith("actor"):
                self.stop(name, LEAVING_SECONDS)
        for name in wanted:
            if name not in self.running and name not in self.closing:
                self.start(name)

    def poll(self, seconds: float) -> set[str]:
        """Returns the roles that finished by themselves. Raises if the run cannot go on."""
        finished, failures = set(), []
        for ended in self._backend.poll(seconds):
            name, asked = ended.name, self.closing.pop(ended.name, None) is not None
            self.running.discard(name)
            save_profile(self._role_context.folder.path, name, ended.profile)
            if ended.error and (not asked or (name in self._factory.learners and not ended.died)):
                failures.append((ended, asked))
            elif name.startswith("actor"):
                self._backend.kill(name)
            elif not ended.error:
                finished.add(name)
        for name in [name for name, deadline in self.closing.items() if time.monotonic() > deadline]:
            self._backend.kill(name)
            del self.closing[name]
        incarnations = self._incarnations.copy()
        for ended, asked in sorted(failures, key=lambda failure: failure[0].died):  # a cause before its effects
            if self._incarnations[ended.name] == incarnations[ended.name]:
                self._restart(ended, hopeless=asked)
        return finished

    def _restart(self, ended: Ended, hopeless: bool) -> None:
        name = ended.name
        # Learners keep step with each other, so they fail and start again as one.
        group = self._factory.learners if name in self._factory.learners else [name]
        kind = (group[0], ended.died)
        if ended.how == "refused":
            raise InputError(f"{name}: {ended.error}")
        if ended.how == "cannot write":
            raise RunError(f"{ended.error}. What was saved is whole: make room, then `repertory resume` the run")
        enough = HEALTHY_LEARNER_SECONDS if group[0] == "learner" and not ended.died else HEALTHY_SECONDS
        self._strikes[kind] = self._strikes[kind] + 1 if ended.seconds < enough else 0
        if name.startswith("actor") and ended.seconds >= enough:
            self._proven.add(name)
        tries = (MAX_DEATHS if ended.died else MAX_ERRORS) * (PROVEN_ACTOR_TRIES if name in self._proven else 1)
        if hopeless or self._strikes[kind] >= tries:
            raise RunError(f"{name}{ended.host and ' on '}{ended.host} cannot go on:\n{ended.error}")
        lines = ended.error.splitlines()
        self._role_context.folder.log(f"Restarting {name}: {lines[0] if ended.died else lines[-1]}")
        self._role_context.folder.record_event("restart", self._status, role=name)
        self._status.restarts[group[0]] = self._status.restarts.get(group[0], 0) + 1
        for member in group:
            if member != name:
                self._backend.kill(member)
            self.start(member)
