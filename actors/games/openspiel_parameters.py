"""Forwards to `actors.games.openspiel`."""

from actors.games.openspiel import *  # noqa: F403
