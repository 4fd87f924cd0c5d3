"""Measures of an agent's strength in an OpenSpiel game of two players. An Elo comes with its 95% interval."""

import csv
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyspiel
from support.commands import env_settings

import repertory
from measures.figure import Figure
from measures.perfect_play import best_moves, optimal_pig, solve
from protocol.devices import prepare_process
from repertory._api.agent import BoardAgent
from repertory._api.loading import open_checkpoint

Player = Callable[[Sequence[pyspiel.State]], Sequence[int]]  # from a batch of positions to a move in each
CHECKPOINTS = {"trained": "latest", "untrained": 0}
MAX_MOVES = 500


def game_of(run: Path) -> pyspiel.Game:
    return pyspiel.load_game(env_settings(run)["id"].removeprefix("openspiel:"))


def run_player(run: Path, simulations: int, checkpoint: str | int = "latest") -> Player:
    prepare_process(1)
    return repertory.load(run, checkpoint, simulations=simulations, sample=False).act_batch


def play_out(states: list[pyspiel.State], players: tuple[Player, Player], random: np.random.Generator) -> np.ndarray:
    """Finish the games in place, with sides alternating. Returns the first player's results: 1, 0 or -1.

    It takes players that `repertory.evaluate` cannot, such as perfect ones. A game that is cut off is a draw.
    """
    for _ in range(MAX_MOVES):
        for order, player in enumerate(players):
            for state in states:
                while state.is_chance_node():
                    outcomes, chances = zip(*state.chance_outcomes(), strict=True)
                    state.apply_action(int(random.choice(outcomes, p=chances)))
            turn = [state for index, state in enumerate(states) if state.current_player() == (index + order) % 2]
            if turn:
                for state, move in zip(turn, player(turn), strict=True):
                    state.apply_action(int(move))
    return np.sign([state.returns()[index % 2] for index, state in enumerate(states)])


def against_engine(
    run: Path, command: str, levels: list[int], simulations: int = 400, episodes: int = 100
) -> Iterator[Figure]:
    """Games against an engine of the Go Text Protocol. `command` starts it, with {} in the place of its level."""
    for level in levels:
        result = repertory.evaluate(run, episodes, against=f"gtp:{command.format(level)}", simulations=simulations)
        for label, key in (("Won", "wins"), ("Drawn", "draws"), ("Lost", "losses")):
            yield Figure(f"{label} at level {level}", result[key], ".0f")
        yield Figure(f"Elo above level {level}", result["elo"], "+z.0f", result["elo_interval"])


def against_rollouts(run: Path, simulations: int = 100, episodes: int = 100) -> Iterator[Figure]:
    """The share of games won against OpenSpiel's MCTS with random rollouts, at equal simulations."""
    for label, checkpoint in CHECKPOINTS.items():
        result = repertory.evaluate(
            run,
            episodes,
            checkpoint=checkpoint,
            against=f"mcts:{simulations}",
            simulations=simulations,
            settings={"evaluation.opening_moves": 2},
        )
        yield Figure(f"Won against MCTS, {label}", result["win_rate"], ".1%")


def against_optimal_pig(run: Path, simulations: int = 100, episodes: int = 2000) -> Iterator[Figure]:
    game = game_of(run)
    for label, checkpoint in CHECKPOINTS.items():
        states = [game.new_initial_state() for _ in range(episodes)]
        results = play_out(states, (run_player(run, simulations, checkpoint), optimal_pig), np.random.default_rng(0))
        yield Figure(f"Won against optimal play, {label}", np.mean(results > 0), ".1%")


def against_minimax(run: Path, simulations: int, episodes: int = 200) -> Iterator[Figure]:
    """Games against a perfect player that varies its moves, and the bare network's accuracy, in a small game."""
    game, random = game_of(run), np.random.default_rng(0)
    solved = {}
    solve(game.new_initial_state(), solved)

    def perfect(states):
        return [random.choice(best_moves(solved[str(state)][1])) for state in states]

    states = [game.new_initial_state() for _ in range(episodes)]
    results = play_out(states, (run_player(run, simulations), perfect), random)
    yield Figure(f"Drawn of {episodes} against perfect play", np.sum(results == 0), ".0f")
    yield Figure("Distinct games among them", len({tuple(state.history()) for state in states}), ".0f")

    decisive = [(state, values) for state, values in solved.values() if len(set(values.values())) > 1]
    moves = run_player(run, 0)([state for state, _ in decisive])
    optimal = [move in best_moves(values) for move, (_, values) in zip(moves, decisive, strict=True)]
    yield Figure(f"Optimal in {len(decisive):,} decisive positions, at 0 simulations", np.mean(optimal), ".1%")


def solved_positions(run: Path, positions: Path, simulations: Sequence[int] = (200, 0)) -> Iterator[Figure]:
    """How often a Connect Four agent's move keeps the result of perfect play, where some move would not.

    `positions` is a CSV file with `moves`, the columns played as digits from 1 to 7, and `s1` to `s7`, each column's
    score under perfect play.
    """
    with positions.open(newline="") as file:
        rows = list(csv.DictReader(file))
    results = np.sign([[float(row[f"s{column}"] or "nan") for column in range(1, 8)] for row in rows])
    decisive = np.flatnonzero(np.nanmin(results, axis=1) < np.nanmax(results, axis=1))
    game = game_of(run)
    states = [game.new_initial_state() for _ in decisive]
    for state, index in zip(states, decisive, strict=True):
        for digit in rows[index]["moves"]:
            state.apply_action(int(digit) - 1)
    for count in simulations:
        optimal = results[decisive, run_player(run, count)(states)] == np.nanmax(results[decisive], axis=1)
        yield Figure(f"Optimal in {len(decisive):,} decisive positions, at {count} simulations", optimal.mean(), ".1%")


def two_networks(run: Path, episodes: int, opening_moves: int = 4) -> Iterator[Figure]:
    """An `mpv` run's two networks together, against each alone with as many simulations as take the same time."""
    game = game_of(run)
    prepare_process(1)

    def seconds_per_move(settings: dict) -> float:
        """The time that the agent takes under these settings, in games against itself."""
        experiment, networks, _ = open_checkpoint(run, "latest", changes=settings)
        algorithm = experiment.algorithm()
        player = BoardAgent(algorithm, algorithm.policy(networks, None)).act_batch
        player([game.new_initial_state()])  # the first call loads the network
        random = np.random.default_rng(0)
        states = [game.new_initial_state() for _ in range(episodes)]
        for state in states:
            for _ in range(opening_moves):
                state.apply_action(int(random.choice(state.legal_actions())))
        began = time.perf_counter()
        play_out(states, (player, player), random)
        return (time.perf_counter() - began) / sum(len(state.history()) - opening_moves for state in states)

    together = seconds_per_move({})
    yield Figure("Milliseconds a move", 1000 * together)
    for alone in ("small", "large"):
        simulations = 100
        settings = {"algorithm.play_with": alone, "algorithm.evaluation_simulations": simulations}
        for _ in range(3):  # time is not quite proportional to simulations
            simulations = max(1, round(simulations * together / seconds_per_move(settings)))
            settings["algorithm.evaluation_simulations"] = simulations
        # The opponent keeps the run's own settings, and so plays with both networks.
        settings["evaluation.opening_moves"] = opening_moves
        result = repertory.evaluate(run, episodes, against=run, settings=settings)
        yield Figure(f"Simulations of the {alone} network in that time", simulations, ".0f")
        yield Figure(f"Elo above the {alone} network", -result["elo"], "+z.0f", result["elo_interval"])
