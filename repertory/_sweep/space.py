"""The settings that a sweep varies, as `--vary KEY=LIST` gives them."""

import itertools
import math
import tomllib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from protocol.errors import InputError
from protocol.secrets import VARIABLE, has_secrets, leaves

Values = dict[str, Any]  # one value for each varied setting, by its dotted key
# For each dotted key, a list, or a table of `choices`, which is a list that is never taken for a range.
Vary = dict[str, list[Any] | dict[str, list[Any]]]

LOG_RATIO = 10  # a range whose high end is at least this many times its low end is searched on a log scale


class Range(NamedTuple):
    low: float
    high: float
    whole: bool

    @property
    def log(self) -> bool:
        return self.low > 0 and self.high / self.low >= LOG_RATIO * (1 - 1e-9)


Space = dict[str, Range | list[Any]]


def parse_vary(assignments: Iterable[str]) -> Vary:
    vary: Vary = {}
    for assignment in assignments:
        key, _, text = (part.strip() for part in assignment.partition("="))
        try:
            given = tomllib.loads(f"value = {text}")["value"]
        except (tomllib.TOMLDecodeError, RecursionError):
            given = None
        values = _listed(given)
        if not (key and isinstance(values, list) and values):
            raise InputError(
                f"--vary takes KEY=LIST, not {assignment[:100]!r}. Write a TOML list in quotes, as in "
                """'learner.batch_size=[32, 64]' or 'algorithm.activation=["relu", "tanh"]'"""
            )
        if key == "seed":
            raise InputError("--vary cannot take seed: use --seeds N, and --set seed=S for the first")
        if any(isinstance(one, str) and has_secrets({name: one}) for name, one in leaves(values, key)):
            raise InputError(
                f'--vary {key} lists a secret, which results would show. List {{ {VARIABLE} = "NAME" }} instead'
            )
        if key in vary:
            raise InputError(f"--vary names {key} twice")
        if len(set(map(repr, values))) < len(values):
            raise InputError(f"--vary {key} lists a value twice")
        vary[key] = given
    return vary


def _listed(given: Any) -> Any:
    return given["choices"] if isinstance(given, dict) and given.keys() == {"choices"} else given


def grid_size(vary: Vary) -> int:
    return math.prod(len(_listed(given)) for given in vary.values())


def first_values(vary: Vary) -> Values:
    return {key: _listed(given)[0] for key, given in vary.items()}


def grid(vary: Vary) -> list[Values]:
    """Every combination of the listed values. Without any, the one empty combination."""
    return [dict(zip(vary, values, strict=True)) for values in itertools.product(*map(_listed, vary.values()))]


def search_space(vary: Vary, accepts: Callable[[Mapping[str, Any]], bool]) -> Space:
    """Read each list of two numbers as a range. `accepts` says whether the settings may take some values."""
    space: Space = {}
    for key, given in vary.items():
        if not (isinstance(given, list) and len(given) == 2 and all(type(end) in (int, float) for end in given)):
            space[key] = _listed(given)
            continue
        low, high = sorted(given)
        if not (low < high and math.isfinite(high - low)):
            raise InputError(f"--vary {key}: a range needs two different, finite ends, not {given}")
        whole = isinstance(low, int) and isinstance(high, int)
        if not key.startswith(("env.kwargs.", "env.task_kwargs.")):  # only these have no declared type
            whole = low % 1 == high % 1 == 0 and not accepts({key: low + 0.5})
        space[key] = Range(low, high, whole)
    return space
