"""Takes Gymnasium's NormalizeObservation and NormalizeReward out of a built environment, single or vector.

Their statistics belong to one copy and are never saved, so evaluation and a loaded agent would see other values than
training did. The algorithm's own normalisers take their place.
"""

import re
from collections.abc import Callable, Collection
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import gymnasium
import numpy as np
from gymnasium import vector, wrappers

from actors.environments.spaces.records import same_value
from actors.environments.wrapper_stack import layers, link_of
from protocol.errors import InputError
from protocol.formats.spaces import Normalized

E = TypeVar("E")
DROPPED = "repertory.dropped_wrappers"  # the key in `metadata` of the names of the wrappers that were taken out
FLOAT32_TOLERANCE = 1e-6
# Gymnasium's wrappers that only rearrange observations, and so suit values in any unit.
_REARRANGING = (
    wrappers.FlattenObservation,
    wrappers.ReshapeObservation,
    wrappers.FilterObservation,
    wrappers.DelayObservation,
    wrappers.TimeAwareObservation,
    wrappers.vector.FlattenObservation,
    wrappers.vector.ReshapeObservation,
    wrappers.vector.FilterObservation,
)


@dataclass(frozen=True)
class _Kind:
    name: Normalized
    place: int  # in the result of `step`
    normalizers: tuple[type, ...]
    transforms: dict[type, str]  # the base classes of wrappers that map such a value, and the method that does it


_OBSERVATIONS = _Kind(
    "observations",
    0,
    (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation),
    {gymnasium.ObservationWrapper: "observation", vector.VectorObservationWrapper: "observations"},
)
_REWARDS = _Kind(
    "rewards",
    1,
    (wrappers.NormalizeReward, wrappers.vector.NormalizeReward),
    {gymnasium.RewardWrapper: "reward", vector.VectorRewardWrapper: "rewards"},
)


def without_normalizers(name: str, env: E, replaced: Collection[Normalized]) -> E:
    """The environment `name` without its normalising wrappers, and without the clips that they are wrapped in.

    `replaced` is what the algorithm normalises itself. A wrapper whose statistics are frozen is a fixed function, and
    stays. Any other that cannot be taken out is refused, some only once they change a value.
    """
    stack = layers(env)
    dropped = [layer for kind in (_OBSERVATIONS, _REWARDS) for layer in _to_drop(name, stack, kind, replaced)]
    kept = [layer for layer in stack if not any(layer is other for other in dropped)]
    if dropped:
        for outer, inner in pairwise(kept):
            setattr(outer, link_of(outer) or "env", inner)
            if isinstance(outer, gymnasium.Wrapper):
                outer._cached_spec = None
        kept[0].metadata = {**kept[0].metadata, DROPPED: [type(layer).__name__ for layer in dropped]}
    for kind in (_OBSERVATIONS, _REWARDS):
        for layer in _outside_normalizer(stack, kind):
            if _has_own_step(layer) and any(layer is other for other in kept):
                _refuse_on_change(layer, kind, _assumes_normalized(name, layer, kind))
        for layer in filter(_keeps_foreign_statistics, kept[:-1]):
            _refuse_on_change(layer, kind, _unsaved(name, layer, kind))
    result: E = kept[0]
    return result


def _is_normalizer(layer: Any, kind: _Kind) -> bool:
    return isinstance(layer, kind.normalizers) and bool(getattr(layer, "update_running_mean", True))


def _outside_normalizer(stack: list[Any], kind: _Kind) -> list[Any]:
    """The innermost normaliser of this kind and the layers around it, outermost first. Empty if there is none."""
    places = [place for place, layer in enumerate(stack) if _is_normalizer(layer, kind)]
    return stack[: places[-1] + 1] if places else []


def _to_drop(name: str, stack: list[Any], kind: _Kind, replaced: Collection[Normalized]) -> list[Any]:
    dropped = []
    for layer in reversed(_outside_normalizer(stack, kind)):
        if _is_normalizer(layer, kind):
            if kind.name not in replaced:
                raise _unsaved(name, layer, kind)
            dropped.append(layer)
        elif isinstance(layer, (*kind.transforms, *kind.normalizers)) and not isinstance(layer, _REARRANGING):
            if not _only_clips(layer, kind):
                raise _assumes_normalized(name, layer, kind)
            dropped.append(layer)
    return dropped


def _only_clips(layer: Any, kind: _Kind) -> bool:
    """Whether the wrapper clips to a range around 0, and leaves values inside that range as they are."""
    probes = [-1e6, 1e6, -30, -7, -3, -0.7, -1e-3, 0, 1e-3, 0.7, 3, 7, 30]
    try:
        method = next(getattr(layer, name) for base, name in kind.transforms.items() if isinstance(layer, base))
        shape = layer.env.observation_space.shape if kind is _OBSERVATIONS else getattr(layer, "num_envs", ())
        results = [np.asarray(method(np.full(shape, probe, np.float32)[()])) for probe in probes]
    except Exception:  # a user's function may raise anything at values that it does not expect
        return False
    low, high = results[:2]
    if low.shape != np.empty(shape).shape or low.dtype.kind != "f" or not ((low < 0) & (high > 0)).all():
        return False
    return all(np.allclose(result, np.clip(probe, low, high)) for probe, result in zip(probes, results, strict=True))


def _has_own_step(layer: Any) -> bool:
    """Whether code other than Gymnasium's handles what the wrapped environment returns."""
    methods = (getattr(type(layer), name, None) for name in ("step", "reset"))
    return not all(getattr(method, "__module__", "").startswith("gymnasium.") for method in methods)


def _keeps_foreign_statistics(layer: Any) -> bool:
    """Whether a wrapper from elsewhere learns a mean. It is told by its names, as such classes share no base."""
    if not (getattr(layer, "update_running_mean", True) and getattr(layer, "training", True)):
        return False
    held = vars(layer).values()
    if any(re.match("Running(Mean|Stat|Moment)", type(value).__name__) for value in held):
        return True
    if any(_is_normalizer(value, kind) for value in held for kind in (_OBSERVATIONS, _REWARDS)):
        return True  # as VectorizeTransformObservation holds the wrapper that it applies
    names = " ".join(vars(layer)).lower().replace("_", " ")
    counts = re.search(r"\b(mean|mu|sum|var)\b", names) and re.search(r"\b(count|n|running)\b", names)
    return bool(counts and re.search("Norm|Standard|Whiten", type(layer).__name__))


def _refuse_on_change(layer: Any, kind: _Kind, error: InputError) -> None:
    """Have `layer` raise `error` when it returns another observation or reward than the environment that it wraps."""
    given: list[Any] = []

    def record(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        result = method(*arguments, **options)
        given[:] = [deepcopy(result[kind.place])]
        return result

    def compare(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        given.clear()
        result = method(*arguments, **options)
        if given and not same_value(result[kind.place], given[0], FLOAT32_TOLERANCE):
            raise error
        return result

    inner = getattr(layer, link_of(layer) or "env")
    for name in ("step", "reset") if kind is _OBSERVATIONS else ("step",):
        setattr(inner, name, partial(record, getattr(inner, name)))
        setattr(layer, name, partial(compare, getattr(layer, name)))


def _unsaved(name: str, layer: Any, kind: _Kind) -> InputError:
    return InputError(
        f"environment {name!r}: the wrapper {type(layer).__name__} learns statistics in each copy, and they are "
        f"neither shared nor saved. Remove it or freeze them. algorithm.normalize_{kind.name} = true does its job"
    )


def _assumes_normalized(name: str, layer: Any, kind: _Kind) -> InputError:
    normalizer = kind.normalizers[0].__name__
    return InputError(
        f"environment {name!r}: the wrapper {type(layer).__name__} changes the {kind.name} that {normalizer} gives, "
        f"and the algorithm's normaliser takes the place of that. Remove {normalizer}, or apply it last"
    )
