"""Two players over a number of games, with seats alternating and openings varied."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from actors.environments.boards import situation_of
from actors.evaluation.episodes import summarise
from protocol.algorithm import Decision, Policy
from protocol.errors import InputError
from protocol.game import Game, State
from protocol.task import Situation

Player = Callable[[Sequence[State]], Sequence[int]]
MAX_OPENING_TRIES = 20


def situation_for(game: Game, states: Sequence[State]) -> Situation:
    adopted = game.adopt(states)
    positions = game.inspect(adopted)
    if (positions.mover < 0).any():
        raise InputError("no player is to move in this state: the game is over, or chance is next")
    return situation_of(game, adopted, positions, np.ones(len(states), np.bool_))


def decide(game: Game, policy: Policy, states: Sequence[State]) -> Decision:
    with torch.inference_mode():
        return policy.act(situation_for(game, states), 1.0)


def policy_player(game: Game, policy: Policy) -> Player:
    return lambda states: decide(game, policy, states).action.tolist()


def rollout_player(game: Game, simulations: int, random: np.random.Generator) -> Player:
    search = game.rollout_search(simulations, int(random.integers(2**31)))
    return lambda states: [search(state) for state in states]


def play_chance(state: State, random: np.random.Generator) -> list[str]:
    """In place. Returns the outcomes' names."""
    names = []
    while state.is_chance_node():
        outcomes, chances = zip(*state.chance_outcomes(), strict=True)
        outcome = outcomes[random.choice(len(outcomes), p=np.divide(chances, sum(chances)))]
        names.append(state.action_to_string(outcome))
        state.apply_action(outcome)
    return names


@dataclass
class Tally:
    """From the first player's side."""

    wins: int = 0
    draws: int = 0
    losses: int = 0

    @property
    def games(self) -> int:
        return self.wins + self.draws + self.losses

    @property
    def points(self) -> float:
        return self.wins + self.draws / 2

    def __str__(self) -> str:
        return f"{self.wins} won, {self.draws} drawn, {self.losses} lost"


class Match:
    """Each opening is played twice, once from each seat. A game that reaches `max_moves` is a draw."""

    def __init__(
        self,
        game: Game,
        players: tuple[Player, Player],
        games: int,
        opening_moves: int,
        max_moves: int,
        random: np.random.Generator,
    ) -> None:
        self._players, self._max_moves, self._random = players, max_moves, random
        openings = self._openings(game, (games + 1) // 2, opening_moves)
        self.states = [openings[index // 2].clone() for index in range(games)]
        self.lengths = [0] * games
        self._playing = [index for index, state in enumerate(self.states) if not state.is_terminal()]

    def _openings(self, game: Game, count: int, moves: int) -> list[State]:
        """Unfinished and distinct, as far as a few tries can make them."""
        openings, seen = [], set()
        for _ in range(count):
            for _ in range(MAX_OPENING_TRIES):
                state = game.new_state()
                line: list[object] = [*play_chance(state, self._random)]
                for _ in range(moves):
                    child = state.child(move := int(self._random.choice(state.legal_actions())))
                    outcomes = play_chance(child, self._random)
                    if not child.is_terminal():
                        state, line = child, [*line, move, *outcomes]
                if tuple(line) not in seen:
                    break
            seen.add(tuple(line))
            openings.append(state)
        return openings

    @property
    def done(self) -> bool:
        return not self._playing

    def step(self) -> None:
        """A move of each player, in every game where it is to move. The first has seat `index % 2`."""
        for who, player in enumerate(self._players):
            turn = [index for index in self._playing if self.states[index].current_player() == (index + who) % 2]
            for index, move in zip(turn, player([self.states[index] for index in turn]) if turn else (), strict=True):
                self.states[index].apply_action(move)
                play_chance(self.states[index], self._random)
                self.lengths[index] += 1
            self._playing = [
                index
                for index in self._playing
                if not self.states[index].is_terminal() and self.lengths[index] < self._max_moves
            ]

    def finish(self) -> Tally:
        while not self.done:
            self.step()
        return self.tally

    @property
    def returns(self) -> list[float]:
        """The first player's."""
        return [state.returns()[index % 2] if state.is_terminal() else 0.0 for index, state in enumerate(self.states)]

    @property
    def tally(self) -> Tally:
        signs = np.sign(self.returns).tolist()
        return Tally(signs.count(1), signs.count(0), signs.count(-1))

    def summary(self) -> dict[str, float]:
        tally, cut_off = self.tally, sum(not state.is_terminal() for state in self.states)
        results = {**vars(tally), "win_rate": tally.wins / tally.games}
        return summarise(self.returns, self.lengths, cut_off) | results
