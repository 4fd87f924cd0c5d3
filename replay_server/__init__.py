"""The replay server: tables with their selectors and rate limiters, and the journal. It does not import torch.

Start at `server.py`, which has a handler for each instruction. An insert goes through `deduplicator.py`,
`validation.py`, `journal.py` and `storage.py`. A sample waits in `sampling.py` until `rate_limiter.py` allows it, and
one of `selectors.py` picks its items.
"""

from protocol.process.numba_cache import provide_numba_cache

provide_numba_cache(__file__)
