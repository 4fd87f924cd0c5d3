"""Forwards to `ids`."""

from actors.environments.ids import GIVEN, pack_given, unpack_given

__all__ = ["GIVEN", "pack_given", "unpack_given"]
