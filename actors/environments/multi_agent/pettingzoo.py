"""PettingZoo's parallel and turn-based (AEC) APIs as a `MultiAgentEnv`. PettingZoo itself is not imported."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from gymnasium import Space

from actors.environments.contract import ContractError
from actors.environments.info_columns import SUCCESS_KEYS
from actors.environments.multi_agent.interface import Turn
from actors.environments.one_copy import has_several_agents
from actors.environments.spaces.arrays import MASK_KEY
from actors.environments.spaces.records import AnySpace
from protocol.errors import InputError

RESULT_KEYS = (*SUCCESS_KEYS, "statistics")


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

    def whole_state(self) -> Any:
        method = getattr(self._env, "state", None)
        try:
            return deepcopy(method()) if callable(method) else None  # a reset may reuse the array
        except (NotImplementedError, AttributeError) as error:
            # PettingZoo's base classes say that there is none, in a message that needs the environment's metadata.
            if isinstance(error, AttributeError) and error.name != "metadata":
                raise
            return None

    def state_space(self) -> AnySpace | None:
        return getattr(self._env, "state_space", None)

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
