"""Each seat's rows hold what that seat saw and earned, and nothing else."""

import itertools
import sys
from contextlib import closing

import numpy as np
import pyspiel
import pytest
from harness import Stage, build_algorithm, turns
from msgspec.structs import replace

from actors.actor import Actor
from actors.environments.multi_agent.making import make_env
from actors.environments.multi_agent.openspiel import OpenSpielEnv
from actors.environments.multi_agent.seats import Seats
from actors.evaluation.exploitability import Exploitability
from learner.members.team import QUEUE
from protocol.interfaces.members import member_tasks
from protocol.messages import Episode
from protocol.settings import EnvSettings
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings

SETTINGS = {"actors.environments": 1, "learner.batch_size": 1, "algorithm.unroll_length": 4, "algorithm.max_lag": 20}


def stored_rows(tmp_path, env, changes=None, unrolls=5):
    """For each seat, what the learner gets: (observation, reward, discount, the next row's observation) in order."""
    settings = SETTINGS | {"env.id": env, "algorithm.pool_size": 0} | (changes or {})
    stage = Stage(tmp_path, build_experiment(read_settings("ppo-self-play", settings)))
    with closing(stage.server):
        networks = stage.experiment.networks()
        (job,) = stage.algorithm.jobs(networks).values()
        stage.publish(networks)
        stage.bound_lag(QUEUE, 1, 20)
        with closing(Actor(stage.experiment, stage.role_context())) as actor:
            turns(16 * unrolls, actor)
        rows = {agent: [] for agent in stage.algorithm.task.agents}
        for _ in range(unrolls):
            data = {name.partition("/")[0]: column[0] for name, column in stage.batches(job)[QUEUE].data.items()}
            data["observation"] = data["observation"][..., 0]  # without the agent's id
            for (seat, agent), step in itertools.product(enumerate(rows), range(4)):
                if not data["last"][step, seat]:
                    row = [data[name][step, seat].item() for name in ("observation", "reward", "discount")]
                    assert not row[2] or data["cut_off"][step + 1, seat] == (data["observation"][step + 1, seat] == 5)
                    rows[agent].append((*row, data["observation"][step + 1, seat].item() if row[2] else None))
    return rows


def assert_episodes(rows, expected):
    for agent, episode in expected.items():
        assert len(rows[agent]) > 2 * len(episode)
        assert rows[agent] == list(itertools.islice(itertools.cycle(episode), len(rows[agent]))), agent


@pytest.mark.parametrize("truncates", [False, True])
def test_a_seat_is_credited_with_what_happens_on_others_turns_and_with_the_last_move(tmp_path, truncates):
    rows = stored_rows(tmp_path, "several_agents:Script", {"env.kwargs.truncates": truncates})
    end = (1, 5) if truncates else (0, None)  # a game that is cut off bootstraps from its final observation
    expected = {
        "a": [(0, 1 + 8 + 64 + 256, 1, 4), (4, 1024, *end)],
        "b": [(1, 16, 1, 2), (2, 128 + 0 + 2048, *end)],
        "c": [(3, 512 + 4096, *end)],
    }
    assert_episodes(rows, expected)


def test_agents_may_leave_and_join_in_mid_episode(tmp_path):
    expected = {
        "early": [(0, 1, 1, 1), (1, 10, 0, None)],
        "late": [(1, 10, 1, 2), (2, 100, 1, 3), (3, 1000, 0, None)],
    }
    assert_episodes(stored_rows(tmp_path, "several_agents:Shifts"), expected)


@pytest.mark.parametrize("env", ["several_agents:Errand", "several_agents:errand_in_turns"])
@pytest.mark.parametrize(
    ("kwargs", "expected"),
    [
        ({}, [(0, 111, 0, None)]),
        ({"truncates": True}, [(0, 111, 1, 5)]),
        ({"back": True}, [(0, 11, 1, 20), (20, 100, 0, None)]),
        ({"back": True, "truncates": True}, [(0, 11, 1, 20), (20, 100, 0, None)]),
    ],
)
def test_a_reward_that_comes_unrolls_after_an_agent_has_left_goes_to_its_last_action(tmp_path, env, kwargs, expected):
    assert_episodes(stored_rows(tmp_path, env, {"env.kwargs": kwargs}, unrolls=15), {"runner": expected})


@pytest.mark.parametrize(
    "name", ["negotiation", "bridge_uncontested_bidding", "negotiation(rng_seed=3)", "misere(game=negotiation())"]
)
def test_a_game_that_draws_its_own_chances_follows_the_seed(name):
    env = OpenSpielEnv(EnvSettings(id=f"openspiel:{name}"))

    def deal(seed):
        env.reset(seed)
        return str(env.state)

    deals = [deal(seed) for seed in (0, None, 1, None)]
    assert len(set(deals)) == 4
    assert [deal(seed) for seed in (1, None, 0, None)] == deals[2:] + deals[:2]


@pytest.mark.parametrize(("changes", "moves", "cut_off"), [({}, 600, False), ({"max_moves": 500}, 500, True)])
def test_an_openspiel_game_is_played_to_its_own_end_unless_a_limit_is_set(changes, moves, cut_off):
    env = OpenSpielEnv(
        EnvSettings(id="openspiel:repeated_game(stage_game=matrix_rps(),num_repetitions=600)", **changes)
    )
    turn, played = env.reset(0), 0
    while turn.views:
        turn, played = env.step({0: 0, 1: 1}), played + 1
    assert (played, bool(turn.truncated)) == (moves, cut_off)


@pytest.mark.parametrize("name", ["kuhn_poker(players=3)", "leduc_poker", "liars_dice(dice_sides=3)"])
def test_a_policy_sees_the_same_in_two_states_exactly_if_its_seat_cannot_tell_them_apart(name):
    env = OpenSpielEnv(EnvSettings(id=f"openspiel:{name}"))
    views, histories = {}, set()
    stack = [pyspiel.load_game(name).new_initial_state()]
    while stack:
        state = stack.pop()
        stack += [state.child(action) for action in state.legal_actions()]
        if state.current_player() >= 0:
            ((seat, view),) = env.views(state).items()
            seen = np.concatenate(view).tobytes()
            assert views.setdefault((seat, state.information_state_string()), seen) == seen
            histories.add(state.history_str())
    assert len(set(views.values())) == len(views) < len(histories)


def unchecked(env, **kwargs):
    """The algorithm for `Shifts`, playing `env`, which would not survive the launch's trial."""
    algorithm = build_algorithm(read_settings("ppo-self-play", SETTINGS | {"env.id": "several_agents:Shifts"}))
    algorithm.run = replace(algorithm.run, env=EnvSettings(id=env, kwargs=kwargs))
    return algorithm


@pytest.mark.parametrize("in_reset", [False, True])
def test_a_copy_that_raises_is_rebuilt_and_only_a_game_under_way_is_counted_as_an_error(in_reset):
    algorithm = unchecked("several_agents:Fragile", in_reset=in_reset)
    games = []
    with closing(Seats(algorithm.run.env, member_tasks(algorithm), 1)) as seats:
        seats.reset(np.random.SeedSequence(0))
        for _ in range(11):
            seats.choose_randomly(np.random.default_rng(0))
            games += [(game.returns.tolist(), game.length, game.error) for game in seats.step().finished.values()]
    whole = ([11, 1110], 4, "")
    assert games == ([whole] * 2 if in_reset else [whole, ([11, 10], 2, "RuntimeError: it blew up"), whole])


def test_a_copy_that_keeps_raising_passes_its_error_on():
    with pytest.raises(RuntimeError, match="it blew up"):
        build_experiment(read_settings("ppo-self-play", {"env.id": "several_agents:Fragile", "env.kwargs.games": 1}))


def test_after_an_error_a_seat_bootstraps_from_the_last_observation_that_it_acted_on(tmp_path, monkeypatch):
    monkeypatch.setattr("actors.environments.copies.MAX_ERRORS", 100)
    noted = []
    monkeypatch.setattr(
        "actors.seat_rollout.failed_episode", lambda _, __, error: noted.append(error) or Episode(0, 1, error=error)
    )
    rows = stored_rows(tmp_path, "several_agents:Fragile")
    assert rows["late"][:5] == [(1, 10, 1, 2), (2, 100, 1, 3), (3, 1000, 0, None), (1, 10, 1, 2), (1, 10, 1, 2)]
    assert set(noted) == {"RuntimeError: it blew up"}


def test_spaces_inside_an_openspiel_parameter_are_kept_and_those_around_it_are_not():
    text = (
        "universal_poker( betting = limit, blind=1 1,raiseSize=2 4,numRounds=2,firstPlayer=1 1,numSuits=2,numRanks=3 )"
    )
    env = OpenSpielEnv(EnvSettings(id=f"openspiel:{text}"))
    assert [env.game.get_parameters()[name] for name in ("betting", "raiseSize")] == ["limit", "2 4"]
    assert Exploitability.of(env) is None  # its raises outgrow its tensor


@pytest.mark.parametrize("name", ["tictactoe_v3", "classic/tictactoe-v3", "pettingzoo.classic.tictactoe_v3"])
def test_pettingzoos_environments_come_from_its_registry_and_not_from_deprecated_modules(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "pettingzoo.classic.tictactoe_v3", None)
    with closing(make_env(EnvSettings(id=f"pettingzoo:{name}"))) as env:
        assert env.agents == ("player_1", "player_2")
