"""A match: two players over a number of games, with alternating sides and random openings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from actors.environments.boards import situation_of
from actors.evaluation.episodes import summarise
from protocol.algorithm import Decision, Policy
from protocol.errors import InputError
from protocol.game import Game, State, move_limit
from protocol.task import Situation

Player = Callable[[Sequence[State]], Sequence[int]]  # from a batch of positions to a move in each
RESIGN = -1  # what a player may give instead of a move
MAX_OPENING_TRIES = 20


def situation_for(game: Game, states: Sequence[State]) -> Situation:
    """Turn state objects into a policy's input. Refuses a state in which no player is to move."""
    adopted = game.adopt(states)
    positions = game.inspect(adopted)
    if (positions.mover < 0).any():
        raise InputError("no player is to move in this state: the game is over, or chance is next")
    return situation_of(game, adopted, positions, np.ones(len(states), np.bool_))


def decide(game: Game, policy: Policy, states: Sequence[State]) -> Decision:
    """Run the policy on a batch of state objects."""
    with torch.inference_mode():
        return policy.act(situation_for(game, states), 1.0)


def policy_player(game: Game, policy: Policy) -> Player:
    return lambda states: decide(game, policy, states).action.tolist()


def rollout_player(game: Game, simulations: int, random: np.random.Generator) -> Player:
    """OpenSpiel's MCTS with random rollouts, at `simulations` per move."""
    search = game.rollout_search(simulations, int(random.integers(2**31)))
    return lambda states: [search(state) for state in states]


def play_chance(state: State, random: np.random.Generator) -> list[str]:
    """Sample and apply chance outcomes, in place, until the state is no chance node. Returns their names."""
    names = []
    while state.is_chance_node():
        outcomes, chances = zip(*state.chance_outcomes(), strict=True)
        outcome = outcomes[random.choice(len(outcomes), p=np.divide(chances, sum(chances)))]
        names.append(state.action_to_string(outcome))
        state.apply_action(outcome)
    return names


@dataclass
class Tally:
    """A match's results, from the side of the first of its two players."""

    wins: int = 0
    draws: int = 0
    losses: int = 0
    cut_off: int = 0  # the draws that only reached the limit on moves

    @property
    def games(self) -> int:
        return self.wins + self.draws + self.losses

    @property
    def points(self) -> float:
        return self.wins + self.draws / 2

    def __str__(self) -> str:
        cut_off = f" ({self.cut_off} cut off)" if self.cut_off else ""
        return f"{self.wins} won, {self.draws} drawn{cut_off}, {self.losses} lost"


class Match:
    """Plays all its games at once, so that each player gets batches of positions.

    Each opening is played twice, once from each side. A game that reaches `max_moves` is a draw.
    """

    def __init__(
        self,
        game: Game,
        players: tuple[Player, Player],
        games: int,
        opening_moves: int,
        max_moves: int,
        random: np.random.Generator,
    ) -> None:
        self._players = players
        self._max_return = game.max_return
        self._max_moves = move_limit(max_moves, game.longest)
        self._random = random
        openings = self._openings(game, (games + 1) // 2, opening_moves)
        self.states = [openings[index // 2].clone() for index in range(games)]
        self.lengths = [0] * games
        self.resigned: dict[int, int] = {}  # for each game that a player gave up, which of the two that was
        self._playing = [index for index, state in enumerate(self.states) if not state.is_terminal()]

    def _openings(self, game: Game, count: int, moves: int) -> list[State]:
        """`count` positions after up to `moves` random moves: unfinished, and distinct if a few tries suffice."""
        openings = []
        seen = set()
        for _ in range(count):
            for _ in range(MAX_OPENING_TRIES):
                state = game.new_state()
                history: list[object] = [*play_chance(state, self._random)]
                for _ in range(moves):
                    move = int(self._random.choice(state.legal_actions()))
                    child = state.child(move)
                    outcomes = play_chance(child, self._random)
                    if not child.is_terminal():
                        state = child
                        history += [move, *outcomes]
                if tuple(history) not in seen:
                    break
            seen.add(tuple(history))
            openings.append(state)
        return openings

    @property
    def done(self) -> bool:
        return not self._playing

    def step(self) -> None:
        """Let each player move in every game where it is its turn. The first player has side `index % 2`."""
        for order, player in enumerate(self._players):
            turn = [index for index in self._playing if self.states[index].current_player() == (index + order) % 2]
            if not turn:
                continue
            moves = player([self.states[index] for index in turn])
            for index, move in zip(turn, moves, strict=True):
                if move == RESIGN:
                    self.resigned[index] = order
                    continue
                self.states[index].apply_action(move)
                play_chance(self.states[index], self._random)
                self.lengths[index] += 1
            self._playing = [
                index for index in self._playing if not self._decided(index) and self.lengths[index] < self._max_moves
            ]

    def _decided(self, index: int) -> bool:
        return index in self.resigned or self.states[index].is_terminal()

    def finish(self) -> Tally:
        """Play every game to its end."""
        while not self.done:
            self.step()
        return self.tally

    @property
    def returns(self) -> list[float]:
        """Each game's return for the first of the two players. 0 for an unfinished game."""
        returns = [
            state.returns()[index % 2] if state.is_terminal() else 0.0 for index, state in enumerate(self.states)
        ]
        for index, order in self.resigned.items():
            returns[index] = self._max_return if order else -self._max_return
        return returns

    @property
    def tally(self) -> Tally:
        signs = np.sign(self.returns).tolist()
        cut_off = sum(not self._decided(index) for index in range(len(signs)))
        return Tally(signs.count(1), signs.count(0), signs.count(-1), cut_off)

    def summary(self) -> dict[str, float]:
        tally = self.tally
        results = {**vars(tally), "win_rate": tally.wins / tally.games}
        return summarise(self.returns, self.lengths, tally.cut_off) | results
