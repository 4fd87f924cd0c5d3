"""The body of each instruction and of its reply. docs/protocol.md describes them."""

import math
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from protocol.tables import Cut, Field, Window

Count = Annotated[int, Meta(ge=0, le=2**53)]
Positive = Annotated[int, Meta(ge=1, le=2**32)]
Name = Annotated[str, Meta(max_length=256)]
Real = Annotated[float, Meta(ge=-1e300, le=1e300)]  # which rules out NaN
Statistics = Annotated[dict[Name, Real], Meta(max_length=64)]
End = Literal["", "terminated", "truncated", "failed"]
MAX_ACTORS = 10_000
MAX_WORLD = 4096
MAX_TASKS = 256
UNLIMITED = 2**53  # the credit of a table that never holds its writers back


class Request(Struct, forbid_unknown_fields=True):
    """The body of a request. `needs_control` limits its instruction to clients with the key in control.json."""

    instruction: ClassVar[str]
    needs_control: ClassVar[bool] = False


class AddExperience(Request):
    instruction = "ADD_EXPERIENCE"
    table: Name
    steps: Annotated[int, Meta(ge=0, le=2**32)] | None = None  # environment steps; by default one per item


class Added(Struct):
    """The reply to ADD_EXPERIENCE."""

    credit: dict[str, int]  # how many more items each table's rate limiter wants


class Share(Struct, forbid_unknown_fields=True):
    """One rank's part in a draw of `count * world` items, which the ranks of a group divide among them."""

    group: Name
    draw: Count  # requests of one group with the same number get slices of the same draw
    rank: Count
    world: Annotated[int, Meta(ge=1, le=MAX_WORLD)]


class Sequences(Struct, frozen=True, forbid_unknown_fields=True):
    """Asks for whole chunks, from one rank's part of the table."""

    rank: Count = 0
    world: Annotated[int, Meta(ge=1, le=MAX_WORLD)] = 1


class Part(Struct, frozen=True, forbid_unknown_fields=True):
    """One shard's part of a draw: the positions from `start` up to `stop`, which are dealt to the ranks in turn."""

    shard: Count
    start: Count
    stop: Count
    chance: Annotated[float, Meta(ge=0, le=1)]  # that one draw falls on this shard


class Sample(Request, omit_defaults=True):
    instruction = "SAMPLE"
    table: Name
    count: Annotated[int, Meta(ge=1, le=2**22)]
    timeout: Annotated[float, Meta(ge=0)] | None = None
    fields: list[str] | None = None
    windows: dict[str, Window] = {}
    passive: bool = False  # bypass samples_per_insert, and leave a sweep's pass alone
    share: Share | None = None
    sequences: Sequences | None = None  # `count` is then a budget of rows
    part: Part | None = None  # of a batch that the first shard has admitted and divided

    @property
    def total(self) -> int:
        """The number of items in the whole draw, over all ranks."""
        return self.count * (self.share.world if self.share else 1)

    @property
    def parked_seconds(self) -> float:
        """How long the server may hold this request before it answers."""
        return math.inf if self.timeout is None else self.timeout


class Sampled(Struct, omit_defaults=True):
    """The reply to SAMPLE, beside its arrays."""

    size: int  # of the table
    env_steps: int  # over all tables
    sweep_end: bool = False  # this batch finishes a pass over the table
    least_probability: float | None = None  # in all ranks' slices of a shared draw
    sequences: int = 0
    rows: int = 0
    parts: list[Part] = []  # what the client must fetch from other shards, to complete this batch
    next_shard: int = 0  # where to ask for the next sequences
    divisible: bool = False  # independent draws that no ratio limits, so a larger batch may stand for several


class Settle(Request, omit_defaults=True):
    """Closes the loans on which a queue gives its items. It names this connection's SAMPLE requests by their ids."""

    instruction = "SETTLE"
    keep: Annotated[list[int], Meta(max_length=4096)] = []  # their replies were read, so the items leave the queue
    cancel: Annotated[list[int], Meta(max_length=4096)] = []  # abandoned, so the items return to the queue


class BoundLag(Request):
    """Lets actors fill `max_lag + 1` batches of a queue, beyond what the newest weights were trained on."""

    instruction = "BOUND_LAG"
    needs_control = True
    table: Name
    batch: Positive  # items that one update takes
    max_lag: Annotated[int, Meta(ge=0, le=2**20)]
    last_id: Annotated[int, Meta(ge=0)] | None = None  # the newest item used. None: all that have left the queue


class Bounded(Struct):
    """The reply to BOUND_LAG."""

    growth: int  # as in the newest RESIZE. 0 if there has been none


class Resize(Request):
    """The sizes that the supervisor has chosen, which the server passes on in its replies to RESERVE and BOUND_LAG."""

    instruction = "RESIZE"
    needs_control = True
    copies: Count  # of the environment, in each actor
    growth: Positive  # batches of `learner.batch_size` that one update takes
    silent: Annotated[list[Count], Meta(max_length=MAX_ACTORS)] = []  # slots of actors whose room goes to others


class Reserve(Request):
    """Asks for room for unrolls that the actor is about to play. It replaces that actor's earlier reservation."""

    instruction = "RESERVE"
    table: Name
    count: Annotated[int, Meta(ge=0, le=2**32)]  # 0 only gives the earlier room back
    actor: Count  # its slot


class Reserved(Struct):
    """The reply to RESERVE. It holds for weights at least as new as the version in its header."""

    count: int  # from 1 to the count asked for
    copies: int = 0  # as in the newest RESIZE. 0 if there has been none


class UpdateExperience(Request):
    instruction = "UPDATE_EXPERIENCE"
    table: Name


class Updated(Struct):
    ignored: int  # ids that were evicted, or drawn before a restart


class Episode(Struct, forbid_unknown_fields=True, omit_defaults=True):
    score: Real = field(name="return")
    length: Count
    statistics: Statistics = {}
    error: Name = ""  # what the environment raised, if that ended the episode


class AddTrajectoryResult(Request, omit_defaults=True):
    instruction = "ADD_TRAJECTORY_RESULT"
    episodes: list[Episode]
    task: Name = ""


class WeightsInfo(Struct, frozen=True, forbid_unknown_fields=True):
    """The version of published weights, and how far training had come when they were published."""

    version: Count = 0
    updates: Count = 0
    env_steps: Count = 0
    progress: Real = 0.0  # the share of the run's budget that is spent, for the actors' schedules


class PutWeights(Request, omit_defaults=True):
    instruction = "PUT_WEIGHTS"
    needs_control = True
    info: WeightsInfo = WeightsInfo()  # the server gives the weights a version above `info.version`
    part: Count = 0
    parts: Annotated[int, Meta(ge=1, le=2**16)] = 1


class GetWeights(Request, omit_defaults=True):
    instruction = "GET_WEIGHTS"
    newer_than: Count = 0
    part: Count = 0  # 0 is the first part of the newest weights
    version: Count = 0  # whose later part is wanted


class WeightsPart(Struct):
    """The reply to GET_WEIGHTS."""

    info: WeightsInfo
    part: int = 0
    parts: int = 0


class Act(Request):
    instruction = "ACT"
    explore: bool = True
    task: Name = ""


class Step(Request, omit_defaults=True):
    """What a client observed in an episode whose loop it runs. `transport/values.py` gives the form of the values."""

    instruction = "STEP"
    episode: Count  # the client's own number for it
    step: Count  # the actions that the client has received in it. A retry repeats it
    task: Name = ""
    observation: Any = None
    action_mask: Any = None
    reward: Real = 0.0
    end: End = ""  # "failed" is a truncation whose return does not count
    statistics: Statistics = {}


class Stepped(Struct):
    """The reply to a STEP that is not its episode's end."""

    action: Any
    evaluation: bool  # the episode is scored, and not learned from
    weights: WeightsInfo


class Report(Struct, forbid_unknown_fields=True):
    """What a role says about itself."""

    role: Literal["actor", "learner", "evaluator", "act"]
    slot: Count = 0
    host: Name = ""
    pid: Count = 0
    weights_version: Count = 0
    updates: Count = 0  # the learner's update count when it published the weights that this role holds
    rate: Real = 0.0  # steps or updates per second
    waiting: Real = 0.0  # the fraction of its time that it spends waiting
    host_busy: Real = 0.0  # the fraction of their time that the cores which it may use are busy, with anything
    copies: Count = 0  # of the environment, that an actor plays at once
    device: Name = ""
    threads: Count = 0
    outside: bool = False  # the supervisor did not start it

    @property
    def name(self) -> str:
        """The role's name, as the supervisor and the logs give it."""
        if self.outside:
            return "outside"
        return f"{self.role}-{self.slot}" if self.role == "actor" or self.slot else self.role


class Status(Request):
    instruction = "STATUS"
    report: Report | None = None
    brief: bool = False  # leave out the results and the reports


class TableStatus(Struct):
    size: int
    capacity: int
    min_size: int
    inserted: int
    sampled: int
    credit: int
    bytes: int
    ignored_updates: int
    dropped: int  # queue items that were given back after their loan had been written off
    inserts_per_second: float
    samples_per_second: float
    fields: dict[str, Field]
    cut: Cut | None = None


class Results(Struct):
    """Episode statistics. The means are over the last 100 episodes, and the rest since the server started."""

    episodes: int
    mean_return: float
    best_return: float
    mean_length: float
    statistics: dict[str, float]
    errors: int = 0  # episodes that ended because the environment raised
    last_error: str = ""
    first_return: float | None = None  # the lowest mean of the first 20 to 100 episodes
    std_return: float = 0.0


class ServerStatus(Struct):
    host: str
    pid: int
    epoch: int  # how often the server has started
    weights_version: int
    env_steps: int
    busy: float  # the fraction of its time that the server spends working
    tables: dict[str, TableStatus]
    results: Results | None = None
    reports: list[Report] = []
    task_results: dict[str, Results] = {}
    shards: list["ServerStatus"] = []  # each one's own figures, if there are several. Those above are then the totals


class Scale(Request, omit_defaults=True):
    instruction = "SCALE"
    needs_control = True
    actors: Annotated[int, Meta(ge=0, le=MAX_ACTORS)]
    auto: bool = False  # the supervisor chooses the number, and `actors` is the most that it may choose


class Scaled(Struct):
    """The reply to SCALE."""

    remark: str = ""  # why so many actors will not all help


class Stop(Request):
    instruction = "STOP"
    needs_control = True


class Failure(Struct):
    """The body of an ERROR reply."""

    kind: Literal["invalid", "timeout", "forbidden", "storage"]
    message: str
