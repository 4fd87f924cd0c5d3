"""Forwards to `actors.environments.spaces.records`."""

from actors.environments.spaces.records import *  # noqa: F403
