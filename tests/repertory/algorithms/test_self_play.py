"""`ppo-self-play` from the launch to a loaded agent."""

import json
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pyspiel
import pytest
import torch
from harness import build_algorithm, command, metrics
from open_spiel.python import policy as tabular
from open_spiel.python.algorithms import exploitability
from several_agents import Roles

import repertory
from protocol.formats.checkpoint import Checkpoint
from protocol.formats.spaces import Reading
from repertory._commands.export import export
from repertory._launch.defaults import read_new_settings
from repertory.algorithms.self_play import PrunedHead, averaging_rate
from repertory.extend import ActionHead
from repertory.networks.target import follow

SMALL = {
    "algorithm.hidden": [32],
    "algorithm.unroll_length": 8,
    "algorithm.pool_every": 5,
    "algorithm.pool_size": 2,
    "actors.count": 1,
    "actors.environments": 32,
    "learner.batch_size": 32,
    "learner.learning_rate": 0.01,
    "evaluation.episodes": 0,
}
# In so few updates of so few games, a weaker magnet would leave the policy circling.
STEADY = {
    "algorithm.magnet_age": 0.25,
    "algorithm.magnet_weight": 0.5,
    "learner.learning_rate": {"start": 0.005, "end": 0},
}
TWO_POLICIES = {"env.policies": {"same": "echo", "other": "con*"}}


def train(out, env, updates, changes=None):
    return repertory.train(out=out, env=env, serial=True, settings=SMALL | {"stop.updates": updates} | (changes or {}))


@pytest.fixture(scope="module")
def kuhn(tmp_path_factory):
    return train(tmp_path_factory.mktemp("kuhn"), "openspiel:kuhn_poker", 40, STEADY)


@pytest.mark.parametrize("env", ["openspiel:leduc_poker", "pettingzoo:tictactoe_v3", "several_agents:Shifts"])
def test_the_preset_is_chosen_for_several_agents_and_is_named_by_a_search_that_refuses_them(env, tmp_path):
    assert read_new_settings(None, {"env.id": env})[0].algorithm["name"] == "self-play"
    with pytest.raises(repertory.InputError, match="ppo-self-play"):
        repertory.train("alphazero", env=env, out=tmp_path / "run", serial=True)


def test_the_reported_exploitability_is_that_of_the_loaded_agent_and_has_fallen(kuhn):
    agent, game = repertory.load(kuhn), pyspiel.load_game("kuhn_poker")
    table = tabular.TabularPolicy(game)
    uniform = exploitability.exploitability(game, table)
    for state in table.states:
        table.action_probability_array[table.state_index(state)] = agent.probabilities(state)
    result = repertory.evaluate(kuhn, 20)
    assert result["exploitability"] == pytest.approx(exploitability.exploitability(game, table), abs=1e-5)
    assert result["exploitability"] < uniform / 2
    assert result["return/player_0"] == -result["return/player_1"] and "pool/elo" in result


@pytest.mark.parametrize("age", [0, 0.2, 0.5])
def test_the_average_has_the_age_that_is_asked_for(age):
    average, newest = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    for update in range(201):
        newest.bias.data.fill_(update)
        follow(average, newest, averaging_rate(update, age))
    assert average.bias.item() == pytest.approx(200 * (1 - age), rel=1e-4)


def test_the_loaded_agent_is_the_average_which_does_not_change_what_is_learned(kuhn, tmp_path):
    newest = train(tmp_path, "openspiel:kuhn_poker", 40, STEADY | {"algorithm.average_age": 0})
    weights = [Checkpoint.read(run.path / "checkpoints/latest").networks for run in (kuhn, newest)]
    torch.testing.assert_close(*({name: own[name] for name in own if ".network." in name} for own in weights))
    state = pyspiel.load_game("kuhn_poker").new_initial_state().child(0).child(1)
    assert abs(repertory.load(kuhn).probabilities(state) - repertory.load(newest).probabilities(state)).max() > 1e-3


def test_pruning_drops_each_heads_unlikely_actions_and_keeps_the_odds_of_the_others():
    task = SimpleNamespace(choices=(3, 3), continuous=False)
    head = ActionHead(task, 1)
    head.logits.bias.data = torch.tensor([0.6, 0.35, 0.05, 0.98, 0.015, 0.005]).log()
    legal = torch.tensor([[True, True, True, False, True, True]])
    pruned = PrunedHead(head, task.choices, 0.1)(torch.zeros(1, 1), legal).probabilities()
    assert pruned[0].tolist() == pytest.approx([0.6 / 0.95, 0.35 / 0.95, 0, 0, 0.75, 0.25])


def test_only_a_final_observations_value_is_shrunk_towards_the_mean_return():
    settings = read_new_settings(None, {"env.id": "openspiel:kuhn_poker", "algorithm.cut_off_trust": 0.25})[0]
    team = build_algorithm(settings)
    (member,) = team.members.values()
    networks = team.networks()
    member.own_networks(networks)["network"].value.mean.fill_(2)
    job = member.jobs(networks)["network"]
    trusted = job.trusted_values(torch.tensor([[10.0, 10]]), {"cut_off": torch.tensor([[False, True]])})
    assert trusted.tolist() == [[10, 4]]


def test_a_loaded_agent_samples_its_actions(kuhn):
    agent = repertory.load(kuhn, 0)
    state = pyspiel.load_game("kuhn_poker").new_initial_state().child(0).child(1)
    torch.manual_seed(0)
    assert np.mean([agent.act(state) for _ in range(300)]) == pytest.approx(agent.probabilities(state)[1], abs=0.1)


@pytest.mark.slow
def test_play_shows_a_person_only_their_own_card(kuhn):
    output = command("play", kuhn.path, input="Pass\nPass\n").stdout
    cards = {line[0] for line in output.splitlines() if line[:1].isdigit()}
    assert len(cards) == 1 and "The game is over" in output and "Chance" not in output


def test_each_policy_learns_its_own_rewards_and_the_pool_survives_a_resume(tmp_path):
    run = train(tmp_path, "several_agents:Orders", 16, TWO_POLICIES)
    for cue in (0, 1):
        assert repertory.load(run, agent="echo").probabilities(cue, [1, 1, 0])[cue] > 0.9
        assert repertory.load(run, agent="other").probabilities(cue, [1, 1, 0])[1 - cue] > 0.9
    with pytest.raises(repertory.InputError, match="same, other"):
        repertory.load(run)

    def members():
        networks = Checkpoint.read(tmp_path / "checkpoints/latest").networks
        return {name: tensor for name, tensor in networks.items() if ".members." in name}

    before = members()
    first = next(name for name in before if ".members.0.body" in name and name.endswith("weight"))
    assert not before[first].equal(before[first.replace(".members.0.", ".members.1.")])
    repertory.resume(run, settings={"stop.updates": 18}, serial=True)
    assert run.status()["updates"] == 18
    torch.testing.assert_close(members(), before)


@pytest.mark.parametrize("view", Roles.VIEWS)
def test_agents_that_share_a_policy_and_a_view_learn_their_own_roles(tmp_path, view):
    run = train(tmp_path / "run", "several_agents:Roles", 12, {"env.kwargs.view": view, "algorithm.magnet_weight": 0})
    assert repertory.evaluate(run, 30)["mean_return"] > 0.9
    seen = Roles(view).seen
    agents = [repertory.load(run, agent=name) for name in Roles.possible_agents]
    torch.manual_seed(0)
    assert [np.bincount(agent.act_batch([seen] * 9)).argmax() for agent in agents] == [0, 1, 2]
    for name in (None, "shared"):
        with pytest.raises(repertory.InputError, match="`agent`: zero, one, two"):
            repertory.load(run, agent=name)

    assert "0 for zero, 1 for one" in "".join(export(run.path, "latest", tmp_path / "policy.onnx", None))
    inputs = {"observation": seen}
    if view == "masked":
        inputs = {"observation": np.float32([1, 1, 1, 0, 0, 1]), "legal": seen["action_mask"] != 0}
    inputs = {name: np.stack([value] * 3) for name, value in inputs.items()} | {"agent": np.arange(3)}
    (exported,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["probabilities"], inputs)
    np.testing.assert_allclose(exported, [agent.probabilities(seen) for agent in agents], atol=1e-5)


def test_a_run_whose_record_has_no_agent_ids_loads_without_a_name_and_resumes(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("repertory._launch.build._new_reading", lambda *_: Reading(indexed=True, heads=True))
        run = train(tmp_path, "several_agents:Roles", 1)
    record = json.loads((tmp_path / "spaces.json").read_text())
    del record["tasks"]["shared"]["reading"]["agent_ids"]
    (tmp_path / "spaces.json").write_text(json.dumps(record))
    repertory.resume(run, settings={"stop.updates": 2}, serial=True)
    unnamed, named = (repertory.load(run, agent=name).probabilities(Roles().seen) for name in (None, "two"))
    assert unnamed.tolist() == named.tolist()


@pytest.mark.parametrize("env", ["several_agents:Errand", "several_agents:errand_in_turns"])
def test_the_agents_statistics_and_late_rewards_reach_the_metrics_and_the_evaluation(tmp_path, env):
    run = train(tmp_path, env, 4)
    result = repertory.evaluate(run, 4)
    assert (result["return/runner"], result["mean_return"], result["statistics/mean_return"]) == (111, 55.5, -1)
    for values in (result, metrics(run.path, "learner")[-1]):
        assert (values["is_success"], values["parcels"], "note" in values) == (0.5, 4, False)


def test_games_that_are_cut_show_and_a_loaded_agent_takes_a_deal_of_any_seed(tmp_path):
    run = train(tmp_path, "openspiel:negotiation", 1, {"env.max_moves": 1})
    assert repertory.evaluate(run, 5)["cut_off"] == 5
    assert metrics(run.path, "learner")[-1]["reached_max_moves"] == 1
    agent = repertory.load(run)
    for name in ("negotiation", "negotiation(rng_seed=7)"):
        state = pyspiel.load_game(name).new_initial_state().child(0)
        assert agent.act(state) in state.legal_actions()
    with pytest.raises(repertory.InputError, match="expected a state of"):
        agent.act(pyspiel.load_game("negotiation(num_symbols=4)").new_initial_state().child(0))


@pytest.mark.parametrize(
    ("policies", "cause"),
    [({"one": "echo"}, "must give contrary one policy"), ({"one": "*", "two": "mute"}, "'mute' matches none")],
)
def test_a_grouping_must_give_each_agent_one_policy(tmp_path, policies, cause):
    with pytest.raises(repertory.InputError, match=cause):
        train(tmp_path / "run", "several_agents:Orders", 1, {"env.policies": policies})


@pytest.mark.slow
@pytest.mark.parametrize("env", ["openspiel:goofspiel(num_cards=3,players=3)", "pettingzoo:simple_speaker_listener_v4"])
def test_simultaneous_moves_and_unequal_spaces_train_and_are_evaluated(tmp_path, env):
    result = repertory.evaluate(train(tmp_path, env, 2), 4)
    assert result["step"] == 2 and 0 <= result["random/win_rate"] <= 1


def test_agents_with_integer_ids_are_grouped_and_loaded_by_them(tmp_path):
    run = train(tmp_path, "several_agents:Numbered", 1, {"env.policies": {"two": 0, "three": [1]}})
    assert [len(repertory.load(run, agent=agent).probabilities([0])) for agent in (0, 1, "1", "two")] == [2, 3, 3, 2]
