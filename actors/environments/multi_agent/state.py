"""What a team's critic sees of the whole game: `state()`, or where there is none every agent's newest observation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from msgspec import structs

from actors.environments.contract import ContractError, stack_observations
from actors.environments.multi_agent.interface import MultiAgentEnv, Turn
from actors.environments.spaces.observations import PRIVILEGED, Observations
from actors.environments.spaces.records import from_record, to_record
from actors.environments.spaces.sets import blank
from protocol.formats.spaces import Reading, Spaces, State
from protocol.settings import EnvSettings
from protocol.transport.packing import Array


def declared_state(env: MultiAgentEnv) -> State | None:
    """That of `state()`, if the environment has it. It begins a game to find out."""
    env.reset(0)
    value = env.whole_state()
    if value is None:
        return None
    space = env.state_space()
    if space is None:
        if np.asarray(value).dtype.kind not in "biuf":
            raise ContractError("has a `state()` that is no array, so it needs a `state_space`")
        space = spaces.Box(-np.inf, np.inf, np.shape(value))
    return State("method", to_record(space))


def state_of_observations(records: Sequence[Spaces]) -> State:
    """`records` has that of each seat's policy."""
    sets = []
    for seat, record in enumerate(records):
        for one in record.reading.sets or ():
            name = one.name.replace("observation", f"observation/{seat}", 1)
            sets.append(structs.replace(one, name=name, role="pooled" if one.role == "picked" else one.role))
    whole = spaces.Tuple([from_record(record.observation) for record in records])
    return State("observations", to_record(whole), tuple(sets))


class StateSource:
    """Gives the state of one copy of a game after each of its turns."""

    def __init__(self, env: MultiAgentEnv, state: State) -> None:
        self._env = env
        self._blank = blank(from_record(state.space)) if state.source == "observations" else None

    def after(self, turn: Turn, begins: bool = False) -> Any:
        if self._blank is None:
            return self._env.whole_state() if turn.views or turn.truncated else None
        if begins:
            self._newest = list(self._blank)
        for seat, observation in (turn.truncated | {seat: view[0] for seat, view in turn.views.items()}).items():
            self._newest[seat] = observation
        return tuple(self._newest)


class States:
    """Encodes states as privileged parts of an observation."""

    def __init__(self, settings: EnvSettings, state: State) -> None:
        self._space = from_record(state.space)
        plain = structs.replace(settings, privileged=())
        self._observations = own = Observations(self._space, plain, Reading(sets=state.sets))
        self._columns = {name: name.replace("observation", f"{PRIVILEGED}/state", 1) for name in own.encoders}
        self.parts = {column: replace(own.parts[name], privileged=True) for name, column in self._columns.items()}

    def encode(self, states: Sequence[Any]) -> dict[str, Array]:
        try:
            frames = self._observations.finite(stack_observations(self._space, states))
        except ContractError as error:
            raise ContractError(f"has a `state()` that does not fit its `state_space`: it {error}") from None
        return {column: frames[name] for name, column in self._columns.items()}
