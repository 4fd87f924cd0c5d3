"""Forwards to `actors.environments.spaces.actions`."""

from actors.environments.spaces.actions import *  # noqa: F403
