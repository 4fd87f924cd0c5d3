"""`repertory play`: a person against a checkpoint, in the terminal."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from torch import nn

from actors.environments.multi_agent.openspiel import OpenSpielEnv
from actors.evaluation.matches import decide, play_chance
from actors.evaluation.several_agents import lineup_of
from protocol.errors import InputError
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.game import Game, State, move_limit
from protocol.interfaces.policy import Policy
from protocol.settings import Section
from repertory._api.loading import open_checkpoint
from repertory._api.openspiel_agent import OpenSpielAgent

SHOWN_MOVES = 5


def play(run: Path, checkpoint: str | None, simulations: int | None, second: bool) -> None:
    """Play one game. With `second`, the agent moves first."""
    experiment, networks, _ = open_checkpoint(run, checkpoint, simulations)
    algorithm = next(iter(experiment.algorithms.values()))
    if algorithm.task.agents and algorithm.task.has_states:
        _play_one_seat(algorithm, networks, 1 if second else 0)
        return
    game = algorithm.task.game
    if game is None:
        raise InputError(
            f"{run} learned {algorithm.task.name}, and only board games and OpenSpiel's can be played in the terminal"
        )
    policy = algorithm.policy(networks, None)
    state = game.new_state()
    random = np.random.default_rng()
    person = 1 if second else 0
    for _ in range(move_limit(experiment.run.env.max_moves, game.longest)):
        for outcome in play_chance(state, random):
            print(f"Chance: {outcome}")
        print(f"\n{str(state).rstrip()}\n")
        if state.is_terminal():
            print(_describe_result(state.returns(), person))
            return
        if state.current_player() == person:
            move = _ask_for_move({move: state.action_to_string(move) for move in state.legal_actions()})
        else:
            move = _agents_move(game, policy, state)
        if move is None:
            return
        state.apply_action(move)
    print("The game has reached env.max_moves, and ends here.")


def _play_one_seat(algorithm: Algorithm[Section], networks: nn.ModuleDict, person: int) -> None:
    """Play an OpenSpiel game, showing only the person's own view: the state, chance and others' moves may be secret."""
    env = OpenSpielEnv(algorithm.run.env)
    if person >= len(env.agents):
        raise InputError(f"--second needs a game of several players, and {algorithm.task.name} has one")
    policies = lineup_of(algorithm, networks)
    agents = [OpenSpielAgent(algorithm, policies, name) for name in env.agents]
    print(f"You are {env.agents[person]}.")
    turn = env.reset(None)
    while turn.views:
        actions = {seat: agents[seat].act(env.state) for seat in turn.views if seat != person}
        if person in turn.views:
            print(f"\n{env.text(person)}\n")
            move = _ask_for_move(env.move_names(person))
            if move is None:
                return
            actions[person] = move
        turn = env.step(actions)
    print(f"\n{env.text(person)}\n")
    ending = "has reached env.max_moves" if turn.truncated else "is over"
    print(f"The game {ending}, and your return is {env.state.returns()[person]:g}.")


def _agents_move(game: Game, policy: Policy, state: State) -> int:
    """Choose the agent's move, and print it with the search's preferences and value."""
    decision = decide(game, policy, [state])
    move = int(decision.action[0])
    print(f"The agent plays {state.action_to_string(move)}")
    if "policy" in decision.columns:  # only an agent that searches reports a policy and a value
        shares = decision.columns["policy"][0]
        preferred = sorted(state.legal_actions(), key=lambda option: -shares[option])[:SHOWN_MOVES]
        print("  preferences:", ", ".join(f"{state.action_to_string(one)} {shares[one]:.0%}" for one in preferred))
        print(f"  value for the agent: {decision.columns['value'][0] * game.max_return:+.2f}")
    return move


def _ask_for_move(names: Mapping[int, str]) -> int | None:
    """Prompt until the person types one of these moves, by name or number. Returns None if they quit."""
    accepted = {_without_spaces(name): move for move, name in names.items()}
    if any(name.isdecimal() for name in accepted):  # action numbers would be confused with such names
        print("Moves:", "  ".join(names.values()))
    else:
        accepted |= {str(move): move for move in names}
        print("Moves:", "  ".join(f"{move}={name}" for move, name in names.items()))
    while True:
        try:
            answer = input("Your move, or quit: ")
        except (EOFError, KeyboardInterrupt):
            return None
        if _without_spaces(answer) in accepted:
            return int(accepted[_without_spaces(answer)])
        if _without_spaces(answer) in ("q", "quit"):
            return None
        print(f"{answer!r} is not a legal move. Type one of those above.")


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _describe_result(returns: list[float], person: int) -> str:
    if len(returns) == 1:
        return f"The game is over, with a return of {returns[0]:g}."
    if returns[person] > 0:
        return "You win."
    if returns[person] < 0:
        return "The agent wins."
    return "A draw."
