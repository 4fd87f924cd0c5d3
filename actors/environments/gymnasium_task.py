"""Describes a Gymnasium environment as a `Task`: by trying it out, or from a run's record of its spaces."""

from contextlib import closing

import gymnasium
import numpy as np
from msgspec.structs import replace

from actors.environments.actions import Actions
from actors.environments.builtin import outside
from actors.environments.observations import Observations
from actors.environments.registry import notices
from actors.environments.space_record import from_record, to_record
from actors.environments.vector import UNTRIED, Environments
from protocol.errors import InputError
from protocol.finite import NotFiniteError
from protocol.formats.spaces import Reading, Spaces
from protocol.settings import EnvSettings
from protocol.task import ImagePart, Task
from protocol.transport.packing import Array, stored_bytes

TRIAL_STEPS = 20


def describe(settings: EnvSettings, reading: Reading = UNTRIED) -> Task:
    """Try the environment, and refuse it if it is not supported."""
    try:
        return _try_out(settings, reading)
    except (ImportError, FileNotFoundError) as error:  # its package lacks a dependency, or a data file
        if ":" in settings.name:
            raise  # in the user's own code, where the traceback helps
        raise InputError(f"environment {settings.name!r} cannot be built: {error}") from None


def _try_out(settings: EnvSettings, reading: Reading) -> Task:
    if settings.masked and reading.masks == "unknown":
        reading = replace(reading, masks="info")
    try:
        environments = Environments(settings, 1, reading=reading)
    except gymnasium.error.Error as error:
        raise InputError(f"environment {settings.name!r}: {error}") from None
    except TypeError as error:
        if "argument" not in str(error):
            raise
        raise InputError(f"environment {settings.name!r} does not take these env.kwargs: {error}") from None
    with closing(environments):
        try:
            columns = _first_observations(environments, 0 if settings.name == outside.ID else TRIAL_STEPS)
        except NotFiniteError as error:
            raise InputError(str(error)) from None
        source = environments.masks.source
        spaces = Spaces(
            observation=to_record(environments.vector.single_observation_space),
            action=to_record(environments.vector.single_action_space),
            reading=replace(reading, masks="none" if source == "unknown" else source),
            atari=environments.atari,
            stored_bytes={name: stored_bytes(column) for name, column in columns.items()},
        )
        return _task(settings, spaces, environments.observations, environments.actions, notices(environments.vector))


def recorded_task(settings: EnvSettings, spaces: Spaces) -> Task:
    """The task that `describe` gave when it found these spaces. The environment is neither imported nor started."""
    return _task(settings, spaces, *adapters(settings, spaces), [])


def adapters(settings: EnvSettings, spaces: Spaces) -> tuple[Observations, Actions]:
    """The converters between an environment with these spaces and a policy."""
    observations = Observations(from_record(spaces.observation), settings, spaces.reading, spaces.atari)
    return observations, Actions(from_record(spaces.action), settings.name, spaces.reading)


def _task(
    settings: EnvSettings, spaces: Spaces, observations: Observations, actions: Actions, warnings: list[str]
) -> Task:
    main = observations.encoders["observation"]
    others = {name: encoder for name, encoder in observations.encoders.items() if encoder is not main}
    return Task(
        name=settings.name,
        frame=main.frame,
        history=settings.history,
        scale=main.scale,
        images={name: ImagePart(image.frame, image.scale) for name, image in others.items()},
        layout=observations.layout,
        one_hots=observations.one_hots,
        indexed=observations.indexed,
        actions=actions.count,
        continuous=actions.continuous,
        action_shape=actions.shape,
        heads=actions.heads,
        masked=spaces.reading.masks != "none",
        outside=settings.name == outside.ID,
        stored_frame_bytes=spaces.stored_bytes["observation"],
        spaces=spaces,
        notices=tuple(warnings),
        agents=spaces.agents,
    )


def _first_observations(environments: Environments, steps: int) -> dict[str, Array]:
    """Play randomly, and return the observations as replay would store them: [steps + 1, ...] for each column."""
    environments.reset(np.random.SeedSequence(0))
    random = np.random.default_rng(0)
    rows = [environments.observations.stored(environments.situation)]
    for _ in range(steps):
        environments.step(environments.random_actions(random))
        rows.append(environments.observations.stored(environments.situation))
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
