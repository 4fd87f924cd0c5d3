"""A loaded agent's `act_batch`, `probabilities` and `value`."""

from functools import partial

import gymnasium
import numpy as np
import pyspiel
import pytest
import torch
from gymnasium.wrappers import TimeLimit
from harness import ROOT, train_small
from spaces_lab import Camera, Cue, Floor, LateMask

import repertory
from repertory._api.loading import open_checkpoint

FIXTURES = ROOT / "tests/fixtures"
OBSERVATIONS = np.random.default_rng(0).normal(size=(6, 3, 4)).astype(np.float32)  # [time, environments, size]
TINY = {"stop.updates": 3, "evaluation.episodes": 0, "actors.environments": 2, "learner.batch_size": 4}


class BoundedFloor(Floor):
    action_space = gymnasium.spaces.Box(5, 7, (1,))


class Banned(Cue):
    """Its info bans one action, except at an episode's end."""

    def info(self):
        return {"action_mask": np.arange(2) != self.banned} if self.t < 5 else {}


def tiny_agent(out, env):
    settings = TINY | {"stop.updates": 1, "algorithm.hidden": [4], "algorithm.unroll_length": 4}
    return repertory.load(repertory.train("ppo", env=env, out=out, settings=settings, serial=True))


def calls(agent):
    """Each way to give the agent one observation, and perhaps a mask."""
    return agent.act, agent.probabilities, agent.value, lambda *given: agent.act_batch(*([one] for one in given))


def exported(run, task=None, **inputs):
    experiment, networks, _ = open_checkpoint(run, "latest")
    graph = experiment.algorithm(task).graphs(networks)[""]
    outputs = graph.function(**{name: torch.as_tensor(value) for name, value in inputs.items()})
    return {name: output.numpy() for name, output in zip(graph.outputs, outputs, strict=True)}


def test_a_released_dqn_is_sure_of_its_best_action_and_values_it():
    agent = repertory.load(FIXTURES / "dqn-format-1")
    observation = OBSERVATIONS[0, 0]
    q = exported(FIXTURES / "dqn-format-1", observation=np.tile(observation, (1, agent.algorithm.task.history, 1)))
    best = q["values"][0].argmax()
    assert agent.probabilities(observation).tolist() == np.eye(2)[best].tolist()
    assert agent.value(observation) == pytest.approx(q["values"][0].max())
    only_the_other = np.eye(2)[1 - best]
    assert agent.probabilities(observation, only_the_other).tolist() == only_the_other.tolist()
    assert agent.value(observation, only_the_other) == pytest.approx(q["values"][0].min())


def test_a_released_impala_values_in_the_environments_rewards_and_has_no_probabilities_for_a_box():
    run = FIXTURES / "impala-format-1"
    agent = repertory.load(run, task="CartPole-v1")
    values = exported(run, "CartPole-v1", observation=OBSERVATIONS[:1, :1], state=torch.zeros(1, 4))["value"]
    assert agent.value(OBSERVATIONS[0, 0]) == pytest.approx(values[0])
    with pytest.raises(repertory.InputError, match="Pendulum-v1 has only continuous actions"):
        repertory.load(run, task="Pendulum-v1").probabilities(np.zeros(3))


@pytest.mark.parametrize("preset", ["ppo", "r2d2"])
def test_each_row_of_a_batch_has_its_own_memory_and_a_question_leaves_it_alone(tmp_path, preset):
    memory = {"env.history": 2, "algorithm.lstm": 4, "algorithm.hidden": [8], "replay.min_size": 4}
    run = repertory.train(preset, env="CartPole-v1", out=tmp_path, settings=TINY | memory, serial=True)
    first = np.zeros((6, 3), bool)
    first[3, 1] = True
    together = repertory.load(run)
    actions = []
    for observations, starts in zip(OBSERVATIONS, first, strict=True):
        actions.append(together.act_batch(observations, first=starts))
        together.value(observations[0])
    for row in range(3):
        alone, quiet = repertory.load(run), repertory.load(run)
        for step, observation in enumerate(OBSERVATIONS[:, row]):
            if first[step, row]:
                alone.reset()
                quiet.reset()
            alone.value(-observation)
            assert alone.probabilities(observation).argmax() == alone.act(observation) == actions[step][row]
            quiet.act(observation)
        assert alone.value(observation) == quiet.value(observation) != repertory.load(run).value(observation)


@pytest.mark.parametrize("preset", ["ppo", "dqn"])
def test_probabilities_are_laid_out_as_the_mask_and_a_vector_environments_batch_is_taken(tmp_path, preset):
    settings = TINY | {"algorithm.hidden": [8], "replay.min_size": 4}
    agent = repertory.load(repertory.train(preset, env=Camera, out=tmp_path, settings=settings, serial=True))
    environments = gymnasium.vector.SyncVectorEnv([Camera] * 3)
    observations, _ = environments.reset(seed=0)
    masks = environments.call("action_masks")
    actions = agent.act_batch(observations, masks)
    assert actions in environments.action_space
    for row, mask in enumerate(masks):
        probabilities = agent.probabilities({name: part[row] for name, part in observations.items()}, mask)
        assert not probabilities[~mask].any()
        assert [probabilities[:4].sum(), probabilities[4:].sum()] == pytest.approx([1, 1])
        assert [probabilities[:4].argmax(), probabilities[4:].argmax()] == actions[row].tolist()
    with pytest.raises(repertory.InputError, match="action_masks has 2 entries, and there are 3 observations"):
        agent.act_batch(observations, masks[:2])


def test_an_observation_that_is_not_finite_and_a_missing_mask_are_refused(tmp_path):
    agent, env = tiny_agent(tmp_path, Camera), Camera()
    seen, _ = env.reset(seed=0)
    spoilt = [{"gauge": [np.nan]}, {"gauge": [-np.inf]}, {"gauge": [1e39]}, {"camera": np.full((8, 8, 3), np.nan)}]
    for call in calls(agent):
        for part in spoilt:
            with pytest.raises(repertory.InputError, match="not a finite"):
                call(seen | part, env.action_masks())
        for no_mask in ((), (None,)):
            with pytest.raises(repertory.InputError, match=r"Pass the environment's action_masks\(\)"):
                call(seen, *no_mask)


def test_an_agent_plays_a_vector_environment_whose_final_observations_have_no_mask(tmp_path):
    agent = tiny_agent(tmp_path, Banned)
    with pytest.raises(repertory.InputError, match="trained with action masks"):
        agent.act([1, 0], None)
    for limits in ((5, 5), (5, 3)):  # the info has no masks at all, and then zeros in one row
        environments = gymnasium.vector.SyncVectorEnv([partial(TimeLimit, Banned(), limit) for limit in limits])
        observations, info = environments.reset(seed=0)
        for _ in range(12):
            actions = agent.act_batch(observations, info.get("action_mask"))
            for row in np.flatnonzero(info.get("_action_mask", [])):
                assert info["action_mask"][row, actions[row]]
            observations, *_, info = environments.step(actions)
    assert agent.probabilities([1, 0], [0, 0]).tolist() == agent.probabilities([1, 0], [1, 1]).tolist()


def test_none_stands_for_a_step_without_a_mask_and_leaving_it_out_does_not(tmp_path):
    for call in calls(tiny_agent(tmp_path, LateMask)):
        assert np.array_equal(call([1, 0], None), call([1, 0], [1, 1]))
        with pytest.raises(repertory.InputError, match="trained with action masks"):
            call([1, 0])


def test_a_sampling_agent_follows_its_probabilities():
    agent = repertory.load(FIXTURES / "impala-format-1", task="CartPole-v1", sample=True)
    torch.manual_seed(0)
    actions = agent.act_batch(np.zeros((2000, 4)))
    assert actions.mean() == pytest.approx(agent.probabilities(np.zeros(4))[1], abs=0.04)


def test_sac_values_by_its_saved_critics_and_says_where_they_are(tmp_path):
    settings = {"algorithm.hidden": [8], "algorithm.critic_hidden": [8], "replay.min_size": 4, "evaluation.episodes": 1}
    run = repertory.train("sac", env=BoundedFloor, out=tmp_path, settings=TINY | settings, serial=True)
    assert (
        repertory.load(run).value([1, 0]) == repertory.load(run).value([1, 0]) != repertory.load(run, 0).value([1, 0])
    )
    with pytest.raises(repertory.InputError, match="`latest` also has the critics"):
        repertory.load(run, "best").value([1, 0])


@pytest.mark.slow
def test_a_released_magic_gives_its_critics_value():
    agent = repertory.load(FIXTURES / "magic-format-1")
    values = [agent.value({"context": np.full(4, level), "state": np.zeros((4, 2))}) for level in (0.0, 3.0)]
    assert np.isfinite(values).all() and values[0] != values[1]


def test_a_policy_without_predict_acts_in_batches_and_refuses_the_rest(tmp_path, monkeypatch):
    monkeypatch.delattr("protocol.interfaces.tensor_policy.Acting.predict")
    agent = repertory.load(train_small(tmp_path, TINY))
    assert agent.act_batch(OBSERVATIONS[0]).tolist() == [agent.act(observation) for observation in OBSERVATIONS[0]]
    with pytest.raises(repertory.InputError, match="gives no value, as its policy has no method `predict`"):
        agent.value(OBSERVATIONS[0, 0])


@pytest.mark.slow
def test_a_released_board_agent_gives_its_searchs_policy_and_without_search_its_networks():
    run = FIXTURES / "mpv-format-1"
    opening = pyspiel.load_game("connect_four").new_initial_state()
    winnable = opening.clone()
    for move in (0, 0, 0, 0, 0, 0, 3, 1, 3, 1, 3, 2):  # the first column is full, and 3 wins
        winnable.apply_action(move)
    agent = repertory.load(run, simulations=50)
    assert agent.probabilities(winnable).tolist() == [0, 0, 0, 1, 0, 0, 0]
    assert agent.value(winnable) == 1
    assert agent.act_batch([winnable, opening]).tolist() == [3, agent.act(opening)]
    network = repertory.load(run, simulations=0)
    inputs = network.inputs(winnable)
    outputs = exported(run, observation=inputs["observation"][:, None], legal=inputs["legal"])
    assert network.probabilities(winnable) == pytest.approx(np.exp(outputs["logits"][0]), abs=1e-5)
    assert network.value(winnable) == pytest.approx(outputs["value"][0], abs=1e-5)


@pytest.mark.parametrize("kind", ["Dict", "Tuple"])
def test_act_batch_takes_a_batch_of_masks_that_is_nested_like_the_action(tmp_path, kind):
    def nested(first, second):
        return {"a": first, "b": second} if kind == "Dict" else (first, second)

    class Panel(Cue):
        action_space = getattr(gymnasium.spaces, kind)(nested(*map(gymnasium.spaces.Discrete, (2, 3))))

        def step(self, action):
            return self.reset()[0], 0.0, True, False, {}

    run = repertory.train("ppo", env=Panel, out=tmp_path, settings=TINY | {"stop.updates": 1}, serial=True)
    agent = repertory.load(run)
    actions = agent.act_batch(np.eye(2), nested(np.int8([[0, 1], [1, 0]]), np.int8([[0, 0, 1], [0, 1, 0]])))
    np.testing.assert_equal(actions, nested([1, 0], [2, 1]))
    with pytest.raises(repertory.InputError, match="action_masks has 3 entries, and there are 2"):
        agent.act_batch(np.eye(2), nested(np.ones((3, 2)), np.ones((3, 3))))
