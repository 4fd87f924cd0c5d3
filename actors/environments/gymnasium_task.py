"""Forwards to `actors.environments.trial`."""

from actors.environments.trial import *  # noqa: F403
