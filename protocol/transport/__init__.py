"""How messages travel between processes.

`wire.py` and `packing.py` encode them. A client sends them through `client.py`, `channel.py` (request numbers and
retries) and `link.py` (the socket). A server receives them through `listener.py` and `peers.py`. `access.py` has the
addresses and keys.
"""
