"""The loop that plays evaluations counts every game, and disturbs nothing around it."""

from contextlib import closing

import games  # noqa: F401 - registers the environments
import numpy as np
import pytest
import torch
from harness import build_algorithm
from msgspec.structs import replace

from actors.environments.multi_agent.seats import RandomPolicy
from actors.environments.vector import Environments
from actors.evaluation.play import alone, finish, play
from actors.evaluation.several_agents import SeatGames, SeveralAgents
from actors.evaluation.single_agent import Episodes
from actors.evaluation.video import Film
from protocol.interfaces.policy import Decision
from protocol.settings import EnvSettings, EvaluationSettings
from repertory._launch.config import read_settings


class Ones:
    def act(self, situation, progress):
        return Decision(np.ones(len(situation.first), np.int64))


class Coin:
    def act(self, situation, progress):
        return Decision(torch.randint(2, (len(situation.first),)).numpy())


def endless(count, **settings):
    """Action 1 pays 1, and action 0 nothing."""
    environments = Environments(EnvSettings(id="games:Probe-v0", kwargs={"endless": True}), count)
    return Episodes(environments, EvaluationSettings(**settings))


def test_an_evaluation_counts_long_episodes_as_often_as_short_ones():
    arena = Episodes(Environments(EnvSettings(id="games:Counting-v0"), 50), EvaluationSettings())
    summary = finish(play(arena, [Ones()], alone(420), np.random.SeedSequence(0))).summary()
    assert summary["episodes"] == 420
    assert summary["mean_length"] == pytest.approx(4, abs=0.12)


@pytest.mark.parametrize(("epsilon", "score"), [(0, 200), (0.2, 180)])
def test_an_evaluation_has_a_step_limit_and_a_soft_epsilon(epsilon, score):
    arena = endless(5, epsilon=epsilon, max_steps=200)
    summary = finish(play(arena, [Ones()], alone(5), np.random.SeedSequence(0))).summary()
    assert summary["cut_off"] == 5
    assert summary["mean_return"] == pytest.approx(score, abs=5)


def test_a_policy_that_samples_follows_the_seed_and_leaves_torchs_generator_alone():
    before = torch.get_rng_state()
    one, again, other = (
        finish(play(endless(4, max_steps=50), [Coin()], alone(6), np.random.SeedSequence(seed))).scores.tolist()
        for seed in (0, 0, 1)
    )
    assert one == again != other
    assert torch.equal(torch.get_rng_state(), before)


def test_a_film_has_evenly_spaced_frames_of_the_first_game_from_its_start_to_its_end():
    arena = endless(1, max_steps=13)
    film = Film(lambda: int(arena.environments.lengths[0]), most=5)
    finish(play(arena, [Ones()], alone(2), np.random.SeedSequence(0), film.on_step))
    assert film.frames == [0, 4, 8, 12, 13]


def fragile(**kwargs):
    """The algorithm for `Shifts`, playing `Fragile`, which would not survive the launch's trial."""
    algorithm = build_algorithm(read_settings("ppo-self-play", {"env.id": "several_agents:Shifts"}))
    algorithm.run = replace(algorithm.run, env=EnvSettings(id="several_agents:Fragile", kwargs=kwargs))
    return algorithm


def test_an_evaluation_of_several_agents_counts_errors_and_scores_them_as_its_worst_game(monkeypatch):
    monkeypatch.setattr("actors.environments.copies.MAX_ERRORS", 100)
    algorithm = fragile()
    with closing(SeatGames(algorithm, algorithm.run.env, 2)) as arena:
        arena.seats.envs[1]._env.games = 1  # so it raises in the game that comes next
        lineup = {name: RandomPolicy(own, np.random.default_rng(0)) for name, own in arena.seats.policies.items()}
        results = finish(play(arena, [lineup, lineup], np.array([[0, 1], [0, 1]]), np.random.SeedSequence(0)))
    assert results.errors == {1: "RuntimeError: it blew up"}
    assert results.returns.tolist() == [[11, 1110], [11, 1110]]  # and not the 10 that its opponent had by then
    algorithm = fragile(games=1)
    values = SeveralAgents(algorithm, algorithm.networks()).evaluate(1, np.random.SeedSequence(0), None, None, None)
    assert (values["errors"], values["mean_length"]) == (1, 2)
