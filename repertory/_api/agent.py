"""What `repertory.load` returns: a policy that takes observations as the environment gives them."""

from collections.abc import Mapping, Sequence
from copy import copy, deepcopy
from typing import Any, Literal

import numpy as np
import torch
from gymnasium.spaces import Dict, Tuple
from msgspec.structs import replace

from actors.environments.masks import SOURCE_NAMES, flat_mask, unbatch
from actors.environments.spaces.arrays import MASK_KEY
from actors.environments.spaces.observations import FrameStack
from actors.environments.spaces.records import AnySpace, from_record, name_of, part_at, parts_of
from actors.environments.spaces.resizing import resizable, resized
from actors.environments.spaces.sets import Edges, Items, Padded, Table
from actors.environments.trial import adapters
from actors.evaluation.matches import decide, situation_for
from protocol.errors import InputError
from protocol.formats.spaces import Spaces
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.game import State
from protocol.interfaces.policy import Policy
from protocol.interfaces.task import Situation
from protocol.settings import Section
from protocol.transport.packing import Array


def _predicted(
    algorithm: Algorithm[Section], policy: Policy, situation: Situation, what: Literal["probabilities", "value"]
) -> Array:
    """One part of the policy's `Prediction` for a batch of one, or an InputError if it has no such part."""
    name = algorithm.run.algorithm["name"]
    if what == "probabilities" and not algorithm.task.choices:
        raise InputError(f"{algorithm.task.name} has only continuous actions, which have no probabilities")
    if what == "value" and algorithm.task.has_privileged:
        raise InputError(f"an agent of {name} gives no value here, as its critic sees more than the agent does")
    if not hasattr(policy, "predict"):
        raise InputError(f"an agent of {name} gives no {what}, as its policy has no method `predict`")
    with torch.inference_mode():
        values = getattr(copy(policy).predict(situation), what)  # a copy, which may reset its recurrent state
    if values is None:
        raise InputError(f"an agent of {name} gives no {what}, as that algorithm learns none")
    return np.asarray(np.asarray(values, np.float64)[0])


def _first_part(masks: Any) -> Any:
    """The first array in nested masks."""
    while isinstance(masks, Mapping | tuple) and masks:
        masks = next(iter(masks.values())) if isinstance(masks, Mapping) else masks[0]
    return masks


def _is_batch_of_tuples(masks: Any) -> bool:
    """Whether `masks` has a batch for each part of the action, and not a mask for each row."""
    return isinstance(masks, tuple) and isinstance(first := _first_part(masks), np.ndarray) and first.ndim > 1


def _rows_of(space: AnySpace, batch: Any) -> list[Any]:
    """Each observation in a vector environment's batch, which may lack the parts that the agent does not take."""
    if not isinstance(space, Dict | Tuple):
        return list(batch)
    keys = [key for key in parts_of(space) if isinstance(space, Tuple) or key in batch]
    rows = zip(*(_rows_of(space[key], batch[key]) for key in keys), strict=True)
    return [row if isinstance(space, Tuple) else dict(zip(keys, row, strict=True)) for row in rows]


class _Omitted:
    """The default of a mask. It differs from None, which says that the environment gave no mask at this step."""

    def __repr__(self) -> str:
        return "..."


_OMITTED: Any = _Omitted()


class Agent:
    """A trained policy for a Gymnasium environment."""

    def __init__(self, algorithm: Algorithm[Section], policy: Policy) -> None:
        self.algorithm = algorithm
        self._policy = policy
        spaces = algorithm.task.spaces
        assert spaces
        self._read_as(replace(spaces, reading=replace(spaces.reading, privileged=False)))
        self._mask_source = spaces.reading.masks
        # Whether None may stand for a mask. Where the run always had one, only once the caller has found one.
        self._takes_none = self._mask_source == "info" and not spaces.always_masked
        self.reset()

    def _read_as(self, spaces: Spaces) -> None:
        self._spaces = spaces
        self._space = from_record(spaces.observation)
        self._observations, self._actions = adapters(self.algorithm.run.env, spaces)

    def reset(self) -> None:
        """Clear the frame stack and any recurrent state. Call this at the start of each episode."""
        self._stack = FrameStack(self.algorithm.task.history)
        self._rows = 0  # the episodes that are under way

    def act(self, observation: Any, action_mask: Any = _OMITTED) -> Any:
        """Choose an action, in the form that the environment takes.

        Pass `observation` as the environment gave it, and as `action_mask` its `info.get("action_mask")` or
        `action_masks()`, which a run with masks needs. A mask inside the observation is found there.
        """
        return self._actions.one(self._step([observation], [action_mask], None)[0])

    def act_batch(self, observations: Any, action_masks: Any = _OMITTED, first: Any = None) -> Any:
        """Choose an action in each of several environments, in the form that a vector environment takes.

        `observations` and `action_masks` are lists, or a vector environment's batches. Each row has its own frame stack
        and recurrent state, which start anew where `first` is True, and in all rows if their number changes.
        """
        if isinstance(observations, Mapping) or (isinstance(observations, tuple) and isinstance(self._space, Tuple)):
            observations = _rows_of(self._space, observations)
        rows = list(observations)
        if not rows:
            raise InputError("act_batch needs at least one observation")
        if action_masks is None or action_masks is _OMITTED:
            masks = [action_masks] * len(rows)
        elif isinstance(action_masks, Mapping) or _is_batch_of_tuples(action_masks):
            masks = [unbatch(action_masks, row) for row in range(len(_first_part(action_masks)))]
        else:
            masks = list(action_masks)
        for name, given in (("action_masks", masks), ("first", first)):
            if given is not None and len(given) != len(rows):
                raise InputError(f"{name} has {len(given)} entries, and there are {len(rows)} observations")
        return self._actions.many(self._step(rows, masks, first))

    def probabilities(self, observation: Any, action_mask: Any = _OMITTED) -> Array:
        """The policy's probability of each action, laid out as a mask is. The agent does not remember this call."""
        probabilities = self._predict(observation, action_mask, "probabilities")
        if self._actions.joined is None:
            return probabilities
        columns = self._actions.joined_mask_columns  # sum each head's share of the combinations
        return np.bincount(columns.ravel(), probabilities.repeat(columns.shape[1]))

    def value(self, observation: Any, action_mask: Any = _OMITTED) -> float:
        """The discounted return that the agent expects from here. The agent does not remember this call."""
        return float(self._predict(observation, action_mask, "value"))

    def _step(self, observations: Sequence[Any], masks: Sequence[Any], first: Any) -> Array:
        situation, self._stack = self._situation(observations, masks, first)
        self._rows = len(observations)
        with torch.inference_mode():
            return self._policy.act(situation, 1.0).action

    def _predict(self, observation: Any, mask: Any, what: Literal["probabilities", "value"]) -> Array:
        situation, _ = self._situation([observation], [mask], None)
        return _predicted(self.algorithm, self._policy, situation, what)

    def _situation(self, observations: Sequence[Any], masks: Sequence[Any], first: Any) -> tuple[Situation, FrameStack]:
        """The policy's input for the next step of these episodes, and a frame stack that includes that step."""
        if self.algorithm.fits_any_rows and resizable(self._spaces):
            self._fit_sets(observations, masks[0])
        encoded = [self._observations.one(observation) for observation in observations]
        frames = {name: np.concatenate([one[name] for one in encoded]) for name in encoded[0]}
        legal = self._legal(observations, masks)
        if len(observations) == self._rows:
            stack = deepcopy(self._stack)
            starts = np.zeros(self._rows, np.bool_) if first is None else np.array(first, np.bool_)
        else:
            stack = FrameStack(self.algorithm.task.history)
            starts = np.ones(len(observations), np.bool_)
        return stack.push(frames, legal, starts), stack

    def _fit_sets(self, observations: Sequence[Any], mask: Any) -> None:
        """Make room for larger sets than any so far. A table sets its own size, as does the mask of a pointer."""
        for observation in observations:
            self._observations.check_present(observation)
        if self._mask_source == "observation" and (mask is None or mask is _OMITTED):
            mask = observations[0].get(MASK_KEY)
        free = resizable(self._spaces)
        rows: dict[str, int] = {}
        edges: dict[str, int] = {}
        for encoder in self._observations.encoders.values():
            if isinstance(encoder, Padded) and (one := free.get(name_of("observation", encoder.keys))):
                most = max(len(encoder.rows(part_at(observation, encoder.keys))) for observation in observations)
                size = max(most, 1 if isinstance(encoder, Table) else encoder.limit)
                if isinstance(encoder, Items) and one.role == "picked" and np.ndim(mask) == 1:
                    size = max(most, len(mask) - one.before - one.after)
                if size != encoder.limit:
                    (edges if isinstance(encoder, Edges) else rows)[one.name] = size
        if rows or edges:
            self._read_as(resized(self._spaces, rows, edges))

    def _legal(self, observations: Sequence[Any], masks: Sequence[Any]) -> Array | None:
        """The policy's mask, or None if no row has one. Refuses a call that lacks the masks that the run needs."""
        omitted = any(mask is _OMITTED for mask in masks)
        masks = [None if mask is _OMITTED else mask for mask in masks]
        if self._mask_source == "observation":
            masks = [seen[MASK_KEY] if mask is None else mask for seen, mask in zip(observations, masks, strict=True)]
        given = {
            row: flat_mask(mask, self._actions, "action_mask") for row, mask in enumerate(masks) if mask is not None
        }
        if self._mask_source in ("info", "method"):
            self._takes_none = self._takes_none or bool(given)
            if omitted or not self._takes_none:
                source = 'info.get("action_mask")' if self._mask_source == "info" else SOURCE_NAMES["method"]
                raise InputError(f"this agent was trained with action masks. Pass the environment's {source} as well")
        if not given:
            return None
        legal = np.ones((len(masks), self._actions.mask_size), np.bool_)
        for row, mask in given.items():
            if mask.any():  # a vector environment fills in zeros for a copy that gave no mask
                legal[row] = mask
        return self._actions.legal(legal)


class BoardAgent:
    """A trained policy for a board game. It can play either side."""

    def __init__(self, algorithm: Algorithm[Section], policy: Policy) -> None:
        assert algorithm.task.game
        self.algorithm = algorithm
        self._game = algorithm.task.game
        self._policy = policy

    def reset(self) -> None:
        """Do nothing: the agent keeps no state between moves, so this call may be left out."""

    def act(self, observation: State) -> int:
        """Choose a move in a `pyspiel.State` or a user's `GameState`, which is left unchanged."""
        return int(self.act_batch([observation])[0])

    def act_batch(self, observations: Sequence[State]) -> Array:
        """Choose a move in each of these states."""
        if not len(observations):
            raise InputError("act_batch needs at least one state")
        return decide(self._game, self._policy, list(observations)).action

    def probabilities(self, state: State) -> Array:
        """The policy's probability of each move, which is 0 for an illegal one."""
        return _predicted(self.algorithm, self._policy, situation_for(self._game, [state]), "probabilities")

    def value(self, state: State) -> float:
        """The return that the agent expects for the player to move."""
        return float(_predicted(self.algorithm, self._policy, situation_for(self._game, [state]), "value"))

    def inputs(self, state: State) -> dict[str, Array]:
        """The inputs that an exported network takes for this position, as a batch of one."""
        situation = situation_for(self._game, [state])
        assert situation.legal is not None
        return {"observation": situation.observation[:, 0], "legal": situation.legal}
