"""Everything that plays: the actor, the evaluator, the inference server, environments and board games."""

from protocol.process.numba_cache import provide_numba_cache

provide_numba_cache(__file__)
