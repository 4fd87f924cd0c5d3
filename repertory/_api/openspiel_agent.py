"""The loaded agent of an OpenSpiel game that was learned in self-play."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
import pyspiel

from actors.environments.multi_agent.openspiel import OpenSpielEnv
from actors.games.openspiel import rules_of
from protocol.errors import InputError, unknown
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.members import member_name
from protocol.interfaces.policy import Policy
from protocol.settings import Section
from protocol.transport.packing import Array
from repertory._api.agent import Agent


class OpenSpielAgent:
    """Plays whoever is to move in a `pyspiel.State`, or only the agents that `name` stands for.

    Its policy gets only what that player may see of the state.
    """

    def __init__(self, algorithm: Algorithm[Section], policies: Mapping[str, Policy], name: str | None = None) -> None:
        self.algorithm = algorithm
        self._env = OpenSpielEnv(algorithm.run.env)
        self._name = name
        self._agents: dict[int, Agent] = {}  # by seat
        for seat, player in enumerate(self._env.agents):
            policy = member_name(algorithm, player)
            if name in (None, player, policy, str(seat)):
                self._agents[seat] = Agent(algorithm.members[policy], copy(policies[policy]))  # with its own memory
        if not self._agents:
            raise unknown("agent", str(name), [*self._env.agents, *algorithm.members])

    def reset(self) -> None:
        """Clear any recurrent state. An agent that has one needs this at the start of each game."""
        for agent in self._agents.values():
            agent.reset()

    def act(self, observation: Any) -> int:
        """Sample a move. The state is left unchanged."""
        agent, tensor, mask = self._view(observation)
        return int(agent.act(tensor, mask))

    def act_batch(self, observations: Sequence[Any]) -> Array:
        """Sample a move in each of these states."""
        if not all(member.stateless for member in self.algorithm.members.values()):
            raise InputError("this agent remembers its game, so load one for each game, and call `act`")
        return np.array([self.act(state) for state in observations], np.int64)

    def probabilities(self, state: Any) -> Array:
        """The probability of each move, which is 0 for an illegal one."""
        agent, tensor, mask = self._view(state)
        return agent.probabilities(tensor, mask)

    def value(self, state: Any) -> float:
        """The discounted return that the agent expects for the player."""
        agent, tensor, mask = self._view(state)
        return agent.value(tensor, mask)

    def inputs(self, state: Any) -> dict[str, Array]:
        """The inputs that an exported network takes for this state, as a batch of one."""
        _, tensor, mask = self._view(state)
        return {"observation": tensor[None], "legal": mask[None]}

    def _view(self, state: Any) -> tuple[Agent, Array, Array]:
        """The agent of the one seat that this object plays in `state`, its observation and its mask."""
        game = self._env.game
        if not isinstance(state, pyspiel.State):
            raise InputError(f"expected a pyspiel.State of {game}, not a {type(state).__name__}")
        given = state.get_game()
        if rules_of(given) != rules_of(game):
            raise InputError(f"expected a state of {game}, not of {given}")
        if state.is_terminal() or state.is_chance_node():
            raise InputError("no player is to move in this state: the game is over, or chance is next")
        views = self._env.views(state)
        seats = [seat for seat in views if seat in self._agents]
        if not seats:
            raise InputError(f"{self._name} is not to move in this state")
        if len(seats) > 1:
            raise InputError('several players move at once in this state. Load each one as agent="player_N"')
        return self._agents[seats[0]], *views[seats[0]]
