"""Forwards to `actors.environments.multi_agent.one_game`."""

from actors.environments.multi_agent.one_game import *  # noqa: F403
