"""Forwards to `actors.environments.multi_agent.interface`."""

from actors.environments.multi_agent.interface import *  # noqa: F403
