"""Forwards to `actors.games.checks`."""

from actors.games.checks import *  # noqa: F403
