"""Play an `mpv` run's two networks together against each one alone, at equal time per move.

If the run does not exist, it is trained first. Flags that are not listed here go to `repertory train`.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from commands import cost_line, train
from players import run_player

from actors.evaluation.elo import ratings
from actors.evaluation.match import Match

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path)
parser.add_argument("--preset", default="mpv-connect-four")
parser.add_argument("--games", type=int, default=600)
parser.add_argument("--simulations", type=int, default=100, help="simulations per move of the two-network player")
arguments, flags = parser.parse_known_args()
if not arguments.run.exists():
    print(cost_line(arguments.run, train(arguments.preset, arguments.run, *flags)), flush=True)


class TimedPlayer:
    """A player that searches with `networks`, a value of `play_with`, and measures its time per move."""

    def __init__(self, networks, simulations):
        self.game, self.player = run_player(arguments.run, simulations, play_with=networks)
        self.player([self.game.new_state()])  # the first call loads the network
        self.seconds = self.moves = 0

    def __call__(self, states):
        began = time.perf_counter()
        moves = self.player(states)
        self.seconds += time.perf_counter() - began
        self.moves += len(states)
        return moves


def play(alone, simulations, games, seed):
    """Play both networks against the one named `alone`. Returns the tally, and each player's seconds per move."""
    players = TimedPlayer("both", arguments.simulations), TimedPlayer(alone, simulations)
    game = players[0].game
    tally = Match(game, players, games, 4, game.longest, np.random.default_rng(seed)).finish()
    return tally, *(player.seconds / player.moves for player in players)


for alone in ("small", "large"):
    simulations = arguments.simulations
    for _ in range(3):  # short matches find the number of simulations that takes equal time
        _, ours, theirs = play(alone, simulations, arguments.games // 3, seed=1)
        simulations = max(1, round(simulations * ours / theirs))
    tally, ours, theirs = play(alone, simulations, arguments.games, seed=0)
    elo, interval = ratings([("both", alone, tally)], alone)["both"]
    print(
        f"both, {arguments.simulations} simulations in {1000 * ours:.2f} ms a move, against {alone}, "
        f"{simulations} in {1000 * theirs:.2f} ms: {tally}; {elo:+.0f} ± {interval:.0f} Elo",
        flush=True,
    )
