"""Starts and stops a run's roles, restarts those that fail, and decides when to give up."""

import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from actors.environments.instances import most_actors
from deploy.backend import Backend, Ended, RoleSpec
from deploy.profiling import save_profile
from deploy.role_kinds import RULES, RoleId
from deploy.roles import RoleFactory
from protocol.errors import InputError, RunError
from protocol.formats.run_folder import RunStatus
from protocol.process.lifecycle import outage_seconds
from protocol.process.role import RoleContext, seeds

# The run fails when one role raises, or its process dies, this many times in a row. The two are counted apart.
MAX_ERRORS = 3
MAX_DEATHS = 8
# A death after this much work resets the count of deaths. For errors, that time is in the rules of the role's kind.
HEALTHY_SECONDS_BEFORE_DEATH = 10.0
# Time to close for an actor that is scaled away. It may have to wait out a server restart to send its last chunks.
SCALE_DOWN_SECONDS = 120.0


class RoleManager:
    """Applies the rules of `role_kinds.py` to the roles on one backend. `clock` times the deadlines for closing."""

    def __init__(
        self,
        backend: Backend,
        factory: RoleFactory,
        role_context: RoleContext,
        status: RunStatus,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.running: set[RoleId] = set()
        self.closing: dict[RoleId, float] = {}  # roles that were asked to stop, with their deadlines
        self._backend = backend
        self._factory = factory
        self._role_context = role_context
        self._status = status
        self._clock = clock
        self._incarnations: Counter[RoleId] = Counter()  # how often each role has started
        self._failures_in_a_row: Counter[tuple[RoleId, bool]] = Counter()  # by role, and whether it died
        self._most_actors = most_actors(factory.experiment.run, factory.serial)
        self._final: set[RoleId] = set()
        self._once_healthy: set[RoleId] = set()
        self._outage_ends = -math.inf  # until then, environments that cannot make a step are tried again
        self._relay_hosts: dict[RoleId, str] = {}  # lost hosts stay, so that no two relays have one name

    def start(self, role: RoleId, final: bool = False) -> None:
        """Start a role. With `final`, the evaluator scores the last checkpoint and finishes, also after a restart."""
        if final:
            self._final.add(role)
            for died in (False, True):
                del self._failures_in_a_row[role, died]
        launch, _ = self._role_context.incarnation
        incarnation = (launch, self._incarnations[role])
        role_context = replace(self._role_context, slot=role.slot, incarnation=incarnation, copies=self._status.copies)
        self._incarnations[role] += 1
        spec, make = self._factory.role(role, role_context, role in self._final, self._relay_hosts.get(role, ""))
        kind = list(RULES).index(role.kind)
        seed = seeds(self._factory.experiment.run.seed, "global", kind, role.slot, *role_context.incarnation)
        self._backend.start(replace(spec, profiled=self._factory.profiled), make, seed)
        self.running.add(role)

    def stop(self, role: RoleId, seconds: float | None = None) -> None:
        """Ask a role to close within `seconds`. A second call can only bring its deadline forward."""
        deadline = self._clock() + (seconds or role.rules.closing_seconds)
        if role in self.running:
            self.running.remove(role)
            self.closing[role] = deadline
            self._backend.stop(role)
        elif role in self.closing:
            self.closing[role] = min(self.closing[role], deadline)

    def scale(self, actors: int) -> None:
        """Start or stop actors until there are `actors`, and move some if a host has less than its share.

        A slot that is still closing starts on a later call.
        """
        if actors:
            self._start_relays()
        wanted = [RoleId("actor", slot) for slot in range(actors)]
        for role in sorted(self.running.difference(wanted), key=lambda role: role.name):
            if role.kind == "actor":
                self.stop(role, SCALE_DOWN_SECONDS)
        for role in wanted:
            if role not in self.running and role not in self.closing:
                self.start(role)
        if moving := self._backend.rebalance():
            self._role_context.folder.log(f"Moving {len(moving)} of {actors} actors, to even out the hosts")
            for role in moving:
                self.stop(role, SCALE_DOWN_SECONDS)

    def _start_relays(self) -> None:
        """Start a weights relay on each new host that takes actors."""
        known = set(self._relay_hosts.values())
        for host in self._backend.actor_hosts():
            if host not in known:
                relay = RoleId("relay", len(self._relay_hosts))
                self._relay_hosts[relay] = host
                self.start(relay)

    def _drop_lost_relays(self) -> set[RoleId]:
        """Give up the relays whose hosts are gone. Returns all that were ever given up."""
        hosts = set(self._backend.actor_hosts())
        lost = {relay for relay, host in self._relay_hosts.items() if host not in hosts}
        for relay in lost:
            self.running.discard(relay)
            self._backend.kill(relay)
        return lost

    def room_for_actors(self) -> int:
        return min(self._backend.room(self._actor_spec), self._most_actors)

    def actors_that_have_cores(self) -> int:
        """How many actors would each have cores of their own, beside the learners."""
        run = self._factory.experiment.run
        return (self._backend.cores() - run.learner.count * run.learner.first_threads) // run.actors.threads

    @cached_property
    def _actor_spec(self) -> RoleSpec:
        """That of the second, as the first may host the evaluator and so be tied to the head."""
        return self._factory.role(RoleId("actor", 1), self._role_context)[0]

    def poll(self, seconds: float) -> set[RoleId]:
        """Let the roles work for up to `seconds`, and restart those that failed.

        Returns the roles that ended without an error, except actors that were stopped. Raises if the run must fail.
        """
        finished = set()
        failures = []
        for ended in self._backend.poll(seconds):
            role = ended.role
            was_closing = self.closing.pop(role, None) is not None
            self.running.discard(role)
            save_profile(self._role_context.folder.path, role.name, ended.profile)
            if ended.error and was_closing:
                self._log_unclosed(role, _cause(ended))
            error_matters = not was_closing or (role.rules.must_close_cleanly and not ended.died)
            if ended.error and error_matters:
                failures.append((ended, was_closing))
            elif role.rules.scalable and (was_closing or role.kind == "relay"):
                self._backend.kill(role)
            elif not ended.error:
                finished.add(role)
        self._kill_overdue()
        lost_relays = self._drop_lost_relays()
        incarnations = self._incarnations.copy()
        # Errors come before deaths: when one learner raises, the others lose their peer and are reported as dead.
        for ended, was_closing in sorted(failures, key=lambda failure: failure[0].died):
            restarted_with_its_group = self._incarnations[ended.role] != incarnations[ended.role]
            if not restarted_with_its_group and ended.role not in lost_relays:
                self._restart_or_give_up(ended, was_closing)
        return finished

    def _kill_overdue(self) -> None:
        for role, deadline in list(self.closing.items()):
            if role.rules.holds_environments and self._replay_answers():
                continue  # the backend reports it if it hangs
            if self._clock() > deadline:
                self._backend.kill(role)
                del self.closing[role]
                self._log_unclosed(role, "the replay server is down")

    def _replay_answers(self) -> bool:
        return all(shard in self.running and shard.name not in self._status.silent for shard in self._factory.shards)

    def _log_unclosed(self, role: RoleId, cause: str) -> None:
        if role.rules.holds_environments:
            with suppress(OSError):  # a full disk may be why the run ends
                self._role_context.folder.log(
                    f"Warning: {role.name} was cut short as it closed, and may have left environments open: {cause}"
                )

    def _restart_or_give_up(self, ended: Ended, was_closing: bool) -> None:
        role = ended.role
        if ended.how == "refused":
            raise InputError(f"{role.name}: {ended.error}")
        if ended.how == "cannot write":
            raise RunError(f"{ended.error}. What was saved is whole: make room, then `repertory resume` the run")
        group = self._factory.learners if role.rules.restart_together else [role]
        leader = group[0]
        if self._count_failure(leader, ended) >= self._failure_limit(ended) or was_closing:
            where = f" on {ended.host}" if ended.host else ""
            raise RunError(f"{role.name}{where} cannot go on:\n{ended.error}")

        self._role_context.folder.log(f"Restarting {role.name}: {_cause(ended)}")
        self._role_context.folder.record_event("restart", self._status, role=role.name)
        self._status.restarts[leader.name] = self._status.restarts.get(leader.name, 0) + 1
        for member in group:
            if member != role:
                self._backend.kill(member)
            self.start(member)

    def _count_failure(self, leader: RoleId, ended: Ended) -> int:
        """Count a failure against `leader`, the first role of its group. Returns the number in a row."""
        healthy_seconds = HEALTHY_SECONDS_BEFORE_DEATH if ended.died else ended.role.rules.healthy_seconds
        key = (leader, ended.died)
        if self._within_outage(ended):
            return 0
        # The final evaluation starts from its beginning each time, and no budget would end its restarts.
        if ended.seconds < healthy_seconds or ended.role in self._final:
            self._failures_in_a_row[key] += 1
        else:
            self._failures_in_a_row[key] = 0
            self._once_healthy.add(ended.role)
        return self._failures_in_a_row[key]

    def _within_outage(self, ended: Ended) -> bool:
        """Whether the environments worked not long ago, and now cannot make a step, as while a simulator restarts."""
        if ended.died or not ended.role.rules.holds_environments:
            return False
        if ended.played:
            self._outage_ends = self._clock() + outage_seconds(self._factory.experiment.run.patience)
            return False
        return self._clock() < self._outage_ends

    def _failure_limit(self, ended: Ended) -> int:
        limit = MAX_DEATHS if ended.died and ended.role not in self._final else MAX_ERRORS
        if ended.role in self._once_healthy:
            limit *= ended.role.rules.retry_factor_once_healthy
        return limit


def _cause(ended: Ended) -> str:
    """The one line of a role's error that says most."""
    lines = ended.error.splitlines()
    return lines[0] if ended.died else lines[-1]  # a traceback ends with its exception
