"""Refuses a part of the observation that no network takes, once it varies. A constant part tells the agent nothing."""

from copy import deepcopy
from typing import Any

from actors.environments.equality import same_value
from actors.environments.space_record import AnySpace, Keys, name_of, part_at, summary_of
from protocol.errors import InputError


class ConstantParts:
    """Remembers the first value of each of these `parts` of the observations of the environment `name`."""

    def __init__(self, name: str, parts: dict[Keys, AnySpace]) -> None:
        self._name = name
        self._parts = parts
        self._first: dict[Keys, Any] = {}

    def check(self, observations: Any) -> None:
        """Compare a vector environment's batch with the first observation."""
        for keys, space in self._parts.items():
            for value in part_at(observations, keys):
                if keys not in self._first:
                    self._first[keys] = deepcopy(value)
                elif not same_value(value, self._first[keys]):
                    raise InputError(
                        f"environment {self._name!r}: {name_of('observation', keys)} ({summary_of(space)}) varies, and "
                        "no network can take it. Give it as a Discrete or a Box. If the agent does not need it, drop "
                        'it, as with env.wrappers = [{ name = "FilterObservation", kwargs = { filter_keys = [...] } }]'
                    )
