"""The kinds of role in a run, how one role is identified, and the supervisor's rules for each kind."""

from dataclasses import dataclass
from typing import Literal

RoleKind = Literal["replay", "learner", "evaluator", "act", "actor", "relay"]


@dataclass(frozen=True)
class Rules:
    """How the supervisor stops and restarts the roles of one kind."""

    # Time that the role gets to close, before its process is killed.
    closing_seconds: float
    # An error after this much work counts as a one-off, and resets the role's count of errors in a row.
    healthy_seconds: float = 10.0
    # Multiplies the failures in a row that are allowed, once the role has had such a healthy spell.
    retry_factor_once_healthy: int = 1
    # All roles of the kind wait for each other, so they restart together and share one count of failures.
    restart_together: bool = False
    # An error while the role closes fails the run, because what it had to save is lost.
    must_close_cleanly: bool = False
    # Other roles need it in order to close, so it closes after them.
    closes_last: bool = False
    # The role is one of a pool that grows and shrinks. When it ends, its process is freed and the run goes on.
    scalable: bool = False
    # The role runs on the machine that has the run folder, so a full disk there fails the run.
    beside_run_folder: bool = True
    # The role holds copies of the user's environment, which may be slow to close. While the replay server is up, only
    # `patience` limits its closing. Without the server, it might wait in vain to send its last steps.
    holds_environments: bool = False


RULES: dict[RoleKind, Rules] = {
    "replay": Rules(closing_seconds=5.0, closes_last=True),
    # A learner goes back to a checkpoint, and may need a while to meet the same fault again.
    "learner": Rules(closing_seconds=60.0, healthy_seconds=120.0, restart_together=True, must_close_cleanly=True),
    "evaluator": Rules(closing_seconds=3.0, holds_environments=True),
    "act": Rules(closing_seconds=3.0),
    # An environment that has worked before probably fails only now and then.
    "actor": Rules(
        closing_seconds=5.0,
        retry_factor_once_healthy=4,
        scalable=True,
        beside_run_folder=False,
        holds_environments=True,
    ),
    "relay": Rules(closing_seconds=3.0, closes_last=True, scalable=True, beside_run_folder=False),
}


@dataclass(frozen=True)
class RoleId:
    """One role of a run. It stays the same when the role's process is restarted."""

    kind: RoleKind
    slot: int = 0  # a learner's rank, or the index of an actor, a replay shard or a relay

    @property
    def name(self) -> str:
        """The name in logs and status.json: replay, replay-1, learner, evaluator, act, actor-0, relay-0 and so on."""
        if self.slot or self.rules.scalable:
            return f"{self.kind}-{self.slot}"
        return self.kind

    @property
    def rules(self) -> Rules:
        return RULES[self.kind]


REPLAY = RoleId("replay")  # the first shard, which also keeps the weights and answers STATUS
FIRST_LEARNER = RoleId("learner")
FIRST_ACTOR = RoleId("actor")
EVALUATOR = RoleId("evaluator")
INFERENCE_SERVER = RoleId("act")
