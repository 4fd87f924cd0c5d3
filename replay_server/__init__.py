"""The replay server: tables, sampling orders, flow control and the journal. No torch."""

from protocol.numba_cache import provide_numba_cache

provide_numba_cache(__file__)
