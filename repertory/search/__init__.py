"""One tree search over many games at once. `loop.py` is the place to start reading."""

from protocol.numba_cache import provide_numba_cache

provide_numba_cache(__file__)
