"""Forwards to `actors.environments.batched`."""

from actors.environments.batched import *  # noqa: F403
from actors.environments.registry import *  # noqa: F403
from actors.environments.trial import *  # noqa: F403
