"""Moved to `protocol.messages`."""

from protocol.messages import Reserve, Reserved

__all__ = ["Reserve", "Reserved"]
