"""spaces.json: the spaces of a run's Gymnasium environments, and how the run reads them.

With it, a checkpoint can be loaded and exported without its environment.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from protocol.formats import migration
from protocol.formats.files import read_json, write_json

SPACES_FORMAT = 2
FILE_NAME = "spaces.json"

# Where masks of legal actions come from. "unknown" is for an environment that has not been tried yet.
MaskSource = Literal["unknown", "none", "info", "observation", "method"]
Normalized = Literal["observations", "rewards"]
SetRole = Literal["picked", "pooled", "ordered", "words"]


class Space(Struct, frozen=True, omit_defaults=True):
    """A Gymnasium space as plain data. Each `kind` uses only some of the fields."""

    kind: Literal[
        "Box",
        "Discrete",
        "MultiDiscrete",
        "MultiBinary",
        "Text",
        "Dict",
        "Tuple",
        "OneOf",
        "Sequence",
        "Graph",
        "other",
    ]
    dtype: str = ""
    shape: tuple[int, ...] = ()
    # Inclusive bounds, flattened, or one value if all are equal. JSON has no infinity, so that is "inf" or "-inf".
    low: tuple[int | float | str, ...] = ()
    high: tuple[int | float | str, ...] = ()
    keys: tuple[str | int, ...] = ()  # of a Dict
    parts: tuple["Space", ...] = ()  # for a Graph: the nodes' space, and then any of the edges
    stack: bool = False  # of a Sequence
    text: str = ""  # the characters of a Text, or the class name of any other space


class SetReading(Struct, frozen=True, omit_defaults=True):
    """How a run reads a part of varying length: a Sequence, a Graph, a padded table or a text."""

    name: str  # such as `observation/jobs`
    role: SetRole
    rows: int  # the limit
    edges: int = 0  # the limit, in a Graph of that many nodes
    before: int = 0  # if picked: the entries of a mask before those of its rows
    after: int = 0  # and those after them
    precise: bool = False  # networks get it as float64


class Reading(Struct, frozen=True):
    """How a run turns an environment's spaces into network inputs and action heads. Its first launch fixes this."""

    heads: bool = False  # each part of an action has its own head, and they are not joined into one
    flat: bool = False  # text, and an image that is in a Dict, a Tuple or a stack, are flattened into the vector
    indexed: bool = False  # replay stores a Discrete as its index, and not as the one-hot that networks take
    masks: MaskSource = "unknown"
    ignores_masks: bool = False  # with `masks` "none": one that turns up in an info is passed over, and not refused
    literal_bounds: bool = False  # a Box action is rescaled wherever both bounds are finite, and is never shifted
    agent_ids: bool = False  # a policy that several agents share is told which of them it plays
    needs_bounds: bool = False  # a Box action without two bounds is refused, as the policy stays within -1 and 1
    refuses_varying: bool = False  # a part of the observation that is left out must be constant
    preprocesses_atari: bool = False  # an Atari game is preprocessed even if it is played as copies
    # Whether an id's vector form may be played. The trial chooses "copies" if only they give masks.
    form: Literal["unknown", "vector", "copies"] = "vector"
    # The observation's parts that networks get as float64. None, before a trial, stands for all that float32 may round.
    float64_parts: tuple[str, ...] | None = ()
    # What the algorithm normalises in place of Gymnasium's wrappers. With None, all wrappers stay.
    replaces: tuple[Normalized, ...] | None = None
    sets: tuple[SetReading, ...] | None = ()  # None before a trial
    finds_tables: bool = False  # the trial may take a Box for a set, though `env.sets` does not name it
    privileged: bool = False  # the parts in `env.privileged` are stored for a critic, and not left out
    sees_state: bool = False  # with several agents: so is the whole game's state


UNTRIED = Reading()  # one action head, and masks from wherever they turn up


class State(Struct, frozen=True):
    """What a team's critic sees of the whole game."""

    source: Literal["method", "observations"]  # `state()`, or a Tuple of each agent's newest observation
    space: Space
    sets: tuple[SetReading, ...] = ()


class Spaces(Struct, frozen=True):
    """All that is needed to act in one environment."""

    observation: Space
    action: Space
    reading: Reading
    atari: bool  # observations are ale-py's frames
    stored_bytes: dict[str, int]  # of each observation column in replay, after compression
    agents: tuple[str, ...] = ()  # those that have these spaces and share a policy, if the environment has several
    always_masked: bool = False  # the trial saw a mask wherever an action was due
    goals: bool = False  # its steps can be relabelled with other goals
    width: int = 0  # the copies of a batched simulator, which cannot be divided
    waits: bool = False  # the trial's steps or resets mostly waited, as for a simulator in another process
    shared: str = ""  # if it waits: a global or a class attribute that changed in the trial
    state: State | None = None


class _File(Struct):
    format: int
    tasks: dict[str, Spaces]


def write_spaces(run: Path, tasks: Mapping[str, Spaces]) -> None:
    write_json(run / FILE_NAME, _File(SPACES_FORMAT, dict(tasks)))


def read_spaces(run: Path) -> dict[str, Spaces] | None:
    """The spaces in the run folder `run`, by task, or with several agents by policy. None if it has no record."""
    if not (run / FILE_NAME).exists():
        return None
    stored = read_json(run / FILE_NAME, _File, SPACES_FORMAT)
    if stored.format == SPACES_FORMAT:
        return stored.tasks
    return msgspec.convert(migration.spaces_to_2(read_json(run / FILE_NAME, dict, 1)), _File).tasks
