"""Playing: the acting loop, the chunk cutter, the evaluator, the environments and the board games."""

from protocol.numba_cache import provide_numba_cache

provide_numba_cache(__file__)
