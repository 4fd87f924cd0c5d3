"""PettingZoo's parallel and turn-based (AEC) APIs as a `MultiAgentEnv`. PettingZoo is imported only for an id."""

import importlib
import importlib.util
import re
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from gymnasium import Space

from actors.environments.building import Creator, has_several_agents
from actors.environments.contract import ContractError
from actors.environments.ids import without_prefix
from actors.environments.multi_agent.turns import Turn
from actors.environments.observations import MASK_KEY
from actors.environments.space_record import AnySpace
from protocol.errors import InputError

RESULT_KEYS = ("is_success", "statistics")


def find_creator(env_id: str) -> Creator:
    """What builds `pettingzoo:NAME`, in its parallel form if it has one.

    NAME is a module with `parallel_env` or `env`, or else an id of PettingZoo's registry, whose namespace is optional.
    """
    name = re.sub(r"-(?=v\d+$)", "_", without_prefix(env_id).strip().replace("/", "."))
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"environment {env_id!r}: write pettingzoo:MODULE, such as pettingzoo:connect_four_v3")
    # PettingZoo deprecates its own environments' modules, and NAME-vN is only ever an id.
    is_theirs = name.startswith(("pettingzoo.", "mpe2."))
    creator = None if is_theirs or "-" in env_id else _of_module(env_id, name)
    creator = creator or _registered(env_id, name) or _of_module(env_id, name if is_theirs else f"pettingzoo.{name}")
    if creator is None:
        raise InputError(
            f"environment {env_id!r}: there is no module {name!r} in PettingZoo, in mpe2, installed or in the current "
            "folder. Check its version, and that the extra is there: pip install '.[pettingzoo]'"
        )
    return creator


def _of_module(env_id: str, name: str) -> Creator | None:
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise _missing(env_id, error) from None
    creator: Creator | None = getattr(module, "parallel_env", None) or getattr(module, "env", None)
    if not callable(creator):
        raise InputError(f"environment {env_id!r}: {module.__name__} has neither `parallel_env` nor `env`")
    return creator


def _registered(env_id: str, name: str) -> Creator | None:
    try:
        from pettingzoo import aec_registry, parallel_registry
    except ImportError:
        return None
    wanted = re.sub(r"_(?=v\d+$)", "-", name.removeprefix("pettingzoo.").replace("mpe2.", "mpe.")).replace(".", "/")

    def matching() -> list[Any]:
        specs = [*parallel_registry.values(), *aec_registry.values()]
        return [spec for spec in specs if wanted in (spec.id, spec.id.rpartition("/")[2])]

    if not matching() and importlib.util.find_spec("mpe2"):
        importlib.import_module("mpe2")  # which registers its environments
    if not (specs := matching()):
        return None

    def create(**kwargs: Any) -> Any:
        try:
            return specs[0].make(**kwargs)
        except ModuleNotFoundError as error:
            raise _missing(env_id, error) from None

    return create


def _missing(env_id: str, error: ModuleNotFoundError) -> InputError:
    return InputError(f"environment {env_id!r} needs the module {error.name!r}. Install it")


def adapt(name: str, env: Any) -> "Parallel | TurnBased":
    if not has_several_agents(env):
        raise InputError(
            f"environment {name!r} has no method `observation_space(agent)`, so it is no PettingZoo environment. "
            "For a single agent, use the preset `ppo`"
        )
    if not getattr(env, "possible_agents", None):
        raise InputError(f"environment {name!r} must list every agent that may take part in `possible_agents`")
    return TurnBased(env) if hasattr(env, "last") else Parallel(env)


class _Adapter:
    def __init__(self, env: Any) -> None:
        self._env = env
        self._ids = list(env.possible_agents)
        self._seats = {agent: seat for seat, agent in enumerate(self._ids)}
        self.agents = tuple(map(str, self._ids))
        self._results: dict[Any, dict[str, Any]] = {}  # by agent: the newest RESULT_KEYS of its infos in this game

    def spaces(self, seat: int) -> tuple[AnySpace, AnySpace]:
        spaces = self._env.observation_space(self._ids[seat]), self._env.action_space(self._ids[seat])
        if not all(isinstance(space, Space) for space in spaces):
            raise ContractError(f"must give {self.agents[seat]!r} spaces from gymnasium.spaces")
        return spaces

    def _seat(self, agent: Any) -> int:
        if agent not in self._seats:
            raise ContractError(f"has an agent {agent!r}, which is not in its `possible_agents`")
        return self._seats[agent]

    def _note_results(self, infos: Mapping[Any, Any]) -> None:
        """`infos` is keyed by agent. Results that stand beside the agents' infos count as one more info."""
        for agent, info in [(None, infos), *infos.items()]:
            if isinstance(info, Mapping) and (given := {key: info[key] for key in RESULT_KEYS if key in info}):
                self._results[agent] = self._results.get(agent, {}) | given

    def _with_results(self, turn: Turn) -> Turn:
        if not turn.views:
            turn.infos = list(self._results.values())
        return turn

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()


def _view(observation: Any, info: Mapping[str, Any] | None) -> tuple[Any, Any]:
    if isinstance(observation, dict) and MASK_KEY in observation:
        return observation, observation[MASK_KEY]
    return observation, info.get(MASK_KEY) if info else None


class Parallel(_Adapter):
    """An environment in which every agent that is present, and is given an observation, acts at each step."""

    def reset(self, seed: int | None) -> Turn:
        observations, infos = _dicts(self._env.reset(seed=seed), 2, "reset", "observations, infos")
        self._present: list[Any] = []
        self._results = {}
        return self._turn(observations, {}, {}, {}, infos)

    def step(self, actions: Mapping[int, Any]) -> Turn:
        result = self._env.step({self._ids[seat]: action for seat, action in actions.items()})
        return self._turn(*_dicts(result, 5, "step", "observations, rewards, terminations, truncations, infos"))

    def _turn(self, observations: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any) -> Turn:
        turn = Turn(rewards={self._seat(agent): reward for agent, reward in rewards.items()})
        before = self._present
        self._present = [agent for agent in self._env.agents if not (terminations.get(agent) or truncations.get(agent))]
        for agent in set(before).difference(self._present):
            if truncations.get(agent) and not terminations.get(agent) and agent in observations:
                turn.truncated[self._seat(agent)] = deepcopy(observations[agent])  # a reset may reuse the array
        for agent in self._present:
            if agent in observations:
                turn.views[self._seat(agent)] = _view(observations[agent], infos.get(agent))
        self._note_results(infos)
        return self._with_results(turn)


def _dicts(result: Any, count: int, method: str, names: str) -> Any:
    if not (isinstance(result, tuple) and len(result) == count and all(isinstance(part, Mapping) for part in result)):
        raise ContractError(f"must return ({names}) from `{method}`, each a dict by agent")
    return result


class TurnBased(_Adapter):
    """An environment in which one agent acts at a time. `last` gives its rewards since its previous turn."""

    def reset(self, seed: int | None) -> Turn:
        self._env.reset(seed=seed)
        self._results = {}
        self._paid_while_absent: set[Any] = set()
        self._repeated: dict[Any, float] = {}  # by agent that has come back: the part of `last` that it already has
        return self._next_turn(Turn())

    def step(self, actions: Mapping[int, Any]) -> Turn:
        (action,) = actions.values()
        self._env.step(action)
        return self._next_turn(Turn(rewards=self._rewards_of_absent_agents()))

    def _rewards_of_absent_agents(self) -> dict[int, float]:
        """What a move has paid to agents that are not in `agents`, and for which `last` is therefore not called."""
        given = getattr(self._env, "rewards", {})
        present = set(self._env.agents)
        for agent in self._paid_while_absent & present:
            so_far = getattr(self._env, "_cumulative_rewards", given)
            self._repeated[agent] = so_far.get(agent, 0) - given.get(agent, 0)
        absent = {agent: reward for agent, reward in given.items() if agent not in present and reward}
        self._paid_while_absent = (self._paid_while_absent - present) | absent.keys()
        return {self._seat(agent): reward for agent, reward in absent.items()}

    def _next_turn(self, turn: Turn) -> Turn:
        """Retire the agents that are done, up to the next one that acts."""
        self._note_results(getattr(self._env, "infos", {}))
        retired = set()
        while self._env.agents:
            agent = self._env.agent_selection
            seat = self._seat(agent)
            observation, reward, terminated, truncated, info = self._env.last()
            turn.rewards[seat] = turn.rewards.get(seat, 0) + reward - self._repeated.pop(agent, 0)
            self._note_results({agent: info})
            if not (terminated or truncated):
                turn.views[seat] = _view(observation, info)
                break
            if seat in retired:
                raise ContractError("keeps an agent that is done. Its `step` must call `_was_dead_step` for one")
            retired.add(seat)
            if not terminated:
                turn.truncated[seat] = deepcopy(observation)  # a later step may reuse the array
            self._env.step(None)
            if agent in getattr(self._env, "rewards", {}):
                self._env.rewards[agent] = 0  # `last` has given it, and it must not pass for a later move's
        return self._with_results(turn)
