"""`repertory play`: a person against a checkpoint, in the terminal."""

from pathlib import Path

import numpy as np

from actors.evaluation.match import decide, play_chance
from protocol.algorithm import Policy
from protocol.errors import InputError
from protocol.game import Game, State
from repertory._api.agent import open_checkpoint

SHOWN_MOVES = 5


def play(run: Path, checkpoint: str, simulations: int | None, second: bool) -> None:
    experiment, networks, _ = open_checkpoint(run, checkpoint, simulations)
    game = experiment.tasks[0].game
    if game is None:
        raise InputError(
            f"{run} learned {experiment.tasks[0].name}, and only board games can be played in the terminal"
        )
    policy = experiment.algorithm().policy(networks, None)
    state, random, person = game.new_state(), np.random.default_rng(), int(second)
    for _ in range(experiment.run.env.max_moves):
        for outcome in play_chance(state, random):
            print(f"Chance: {outcome}")
        print(f"\n{str(state).rstrip()}\n")
        if state.is_terminal():
            print(_ending(state.returns(), person))
            return
        move = _ask(state) if state.current_player() == person else _agents_move(game, policy, state)
        if move is None:
            return
        state.apply_action(move)
    print("The game has reached env.max_moves, and ends here.")


def _agents_move(game: Game, policy: Policy, state: State) -> int:
    decision = decide(game, policy, [state])
    move = int(decision.action[0])
    print(f"The agent plays {state.action_to_string(move)}")
    if "policy" in decision.columns:  # it searches
        shares = decision.columns["policy"][0]
        liked = sorted(state.legal_actions(), key=lambda option: -shares[option])[:SHOWN_MOVES]
        print("  preferences:", ", ".join(f"{state.action_to_string(one)} {shares[one]:.0%}" for one in liked))
        print(f"  value for the agent: {decision.columns['value'][0] * game.max_return:+.2f}")
    return move


def _ask(state: State) -> int | None:
    """None if the person leaves."""
    names = {move: state.action_to_string(move) for move in state.legal_actions()}
    typed = {_plain(name): move for move, name in names.items()}
    if any(name.isdecimal() for name in typed):  # a move's number could then be another's name
        print("Moves:", "  ".join(names.values()))
    else:
        typed |= {str(move): move for move in names}
        print("Moves:", "  ".join(f"{move}={name}" for move, name in names.items()))
    while True:
        try:
            answer = input("Your move, or quit: ")
        except (EOFError, KeyboardInterrupt):
            return None
        if _plain(answer) in typed:
            return int(typed[_plain(answer)])
        if _plain(answer) in ("q", "quit"):
            return None
        print(f"{answer!r} is not a legal move. Type one of those above.")


def _plain(text: str) -> str:
    return "".join(text.split())


def _ending(returns: list[float], person: int) -> str:
    if len(returns) == 1:
        return f"The game is over, with a return of {returns[0]:g}."
    return "You win." if returns[person] > 0 else "The agent wins." if returns[person] < 0 else "A draw."
