"""Forwards to `actors.environments.multi_agent.policies`."""

from actors.environments.multi_agent.policies import *  # noqa: F403
