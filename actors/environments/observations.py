"""Forwards to `actors.environments.spaces.observations`."""

from actors.environments.spaces.observations import *  # noqa: F403
