"""Matches in a board game: two players, with alternating sides and random openings."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch

from actors.environments.boards import situation_of
from actors.evaluation.play import Arena, Ending, P, Results, Work, play
from actors.games.random_play import play_random, random_openings, sample_moves
from protocol.errors import InputError
from protocol.interfaces.game import OVER, Game, State, move_limit
from protocol.interfaces.policy import Decision, Policy
from protocol.interfaces.task import Situation
from protocol.transport.packing import Array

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


def match_summary(results: Results) -> dict[str, float]:
    tally = results.tally
    return results.summary() | vars(tally) | {"win_rate": tally.wins / tally.games}


class _Pairs(Arena[P]):
    """All the games of a match at once. Each opening is played from both sides, and a game that is cut off is drawn."""

    def __init__(self, game: Game, games: int, opening_moves: int, max_moves: int, random: np.random.Generator) -> None:
        self.count = games
        self.limit = move_limit(max_moves, game.longest)
        self.returns = np.zeros((games, game.players))
        self.lengths = np.zeros(games, np.int64)
        self._game = game
        self._opening_moves = opening_moves
        self._random = random

    def between(self, one: P, other: P) -> Work[Results]:
        """Play the match. `one` has the first seat in the games of even index."""
        seating = (np.arange(self.count)[:, None] + [0, 1]) % 2
        # Drawn from a copy, so that the openings are the generator's next draws.
        seed = np.random.SeedSequence(int(deepcopy(self._random).integers(2**62)))
        return play(self, (one, other), seating, seed)


class Match(_Pairs[Player]):
    """A match on state objects, which rollout searches and outside engines need. The players take the steps in turn."""

    steps_per_yield = 2

    def reset(self, seed: np.random.SeedSequence) -> None:
        openings = self._openings((self.count + 1) // 2)
        self.states = [openings[index // 2].clone() for index in range(self.count)]
        self.resigned = 0  # games
        self._steps = 0

    def _openings(self, count: int) -> list[State]:
        """`count` positions after the opening's random moves: unfinished, and distinct if a few tries suffice."""
        openings = []
        seen = set()
        for _ in range(count):
            for _ in range(MAX_OPENING_TRIES):
                state = self._game.new_state()
                history: list[object] = [*play_chance(state, self._random)]
                for _ in range(self._opening_moves):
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

    def choose(self, players: Sequence[Player], seating: Array, playing: Array, random: np.random.Generator) -> None:
        player = self._steps % len(players)
        self._steps += 1
        self._playing = {index: self.states[index] for index in np.flatnonzero(playing).tolist()}
        turn = {
            index: state
            for index, state in self._playing.items()
            if not state.is_terminal() and seating[index, state.current_player()] == player
        }
        self._moves = dict(zip(turn, players[player](list(turn.values())), strict=True)) if turn else {}

    def step(self) -> dict[int, Ending]:
        ended = {}
        for index, state in self._playing.items():
            move = self._moves.get(index)
            if move == RESIGN:
                self.resigned += 1
                returns = [self._game.max_return] * 2
                returns[state.current_player()] *= -1
                ended[index] = Ending(returns, self.lengths[index])
            elif move is not None:
                state.apply_action(move)
                play_chance(state, self._random)
                self.lengths[index] += 1
            if state.is_terminal():
                ended[index] = Ending(state.returns(), self.lengths[index])
        return ended


@dataclass(frozen=True)
class Side:
    """A player of a `BatchedMatch`: a policy, of whose moves a share is replaced by uniformly random ones."""

    policy: Policy
    random_share: float


class BatchedMatch(_Pairs[Side]):
    """A match that stays in the game's batched form, for the many quick games of a league. `games` must be even."""

    steps_per_yield = 8

    def reset(self, seed: np.random.SeedSequence) -> None:
        moves = self._opening_moves
        self._states = random_openings(self._game, self.count // 2, self._random, moves, moves).repeat(2, axis=0)
        self._positions = self._game.inspect(self._states)
        self._indices = np.arange(self.count)  # of the games in `_states`, from which finished ones are dropped

    def choose(self, players: Sequence[Side], seating: Array, playing: Array, random: np.random.Generator) -> None:
        positions = self._positions
        unfinished = positions.mover != OVER
        self._moves = np.zeros(len(unfinished), np.int64)
        self._moves[unfinished] = sample_moves(positions, unfinished, self._random)
        to_move = seating[self._indices, positions.mover * unfinished]
        for player, side in enumerate(players):
            turn = unfinished & (to_move == player) & (self._random.random(len(to_move)) >= side.random_share)
            if turn.any():
                legal = positions.legal(self._game.actions)[turn]
                first = np.ones(len(legal), np.bool_)
                situation = Situation(positions.observation[turn, None], legal, first, self._states[turn])
                self._moves[turn] = side.policy.act(situation, 1.0).action

    def step(self) -> dict[int, Ending]:
        unfinished = self._positions.mover != OVER
        self._indices = self._indices[unfinished]
        self._states = self._game.play(self._states[unfinished], self._moves[unfinished])
        if self._game.has_chance:
            play_random(self._game, self._states, self._random)
        self._positions = self._game.inspect(self._states)
        self.lengths[self._indices] += 1
        over = self._positions.mover == OVER
        scores = zip(self._indices[over].tolist(), self._positions.score[over].tolist(), strict=True)
        return {index: Ending((score, -score), self.lengths[index]) for index, score in scores}
