"""Monte Carlo tree search over a batch of games at once. Start reading at `loop.py`."""

from protocol.process.numba_cache import provide_numba_cache

provide_numba_cache(__file__)
