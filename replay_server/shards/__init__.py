"""Replay in several processes on one machine, whose tables behave as those of one server.

Each shard stores and journals its own chunks. All publish their counts in shared memory (`counts.py`), from which each
works out the whole table's rate limiter and eviction (`table.py`). The first shard admits every batch, and divides it.
The client's side is `protocol/transport/sharding.py`.
"""
