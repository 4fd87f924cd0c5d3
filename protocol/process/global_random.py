"""Seeds the global generators of `random` and `np.random`, from which many environments draw."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

GeneratorStates = tuple[Any, Any]


def seed_global_generators(seed: np.random.SeedSequence) -> None:
    # The two use the same algorithm, so equal seeds would give them the same numbers.
    for_python, for_numpy = seed.generate_state(8).reshape(2, 4)
    random.seed(for_python.tobytes())
    np.random.seed(for_numpy)


def global_states() -> GeneratorStates:
    return random.getstate(), np.random.get_state(legacy=False)


def set_global_states(states: GeneratorStates) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])


@contextmanager
def keeping_global_generators() -> Iterator[None]:
    """Put both generators back as they were, whatever the block seeds or draws."""
    states = global_states()
    try:
        yield
    finally:
        set_global_states(states)
