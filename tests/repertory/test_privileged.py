"""Critics see more than policies, and nothing that only they see can change an action."""

from contextlib import closing

import numpy as np
import pytest
import torch
from exported import serving, session, store_run
from harness import turns
from varying import RUN, SIZES, Relay

import repertory
from actors.actor import Actor
from actors.environments.multi_agent.seats import Seats
from actors.evaluation.several_agents import lineup_of
from learner.loop import Learner
from protocol.interfaces.inputs import Parts
from protocol.interfaces.members import member_tasks
from protocol.interfaces.policy import Explore
from protocol.interfaces.task import Situation
from repertory._api.evaluation import record_episode
from repertory._api.loading import open_checkpoint
from repertory._commands.export import export
from repertory._launch.defaults import choose_preset

TEAM = RUN | {"algorithm.lstm": 16, "algorithm.unroll_length": 4, "algorithm.minibatches": 2, "stop.updates": 60}
SEEN = np.float32(np.random.default_rng(0).normal(0, 5, size=(16, 2)))


@pytest.mark.parametrize(
    ("name", "changes"), [("ppo", {}), ("ppo", {"algorithm.lstm": 4}), ("sac", {}), ("impala", {})]
)
def test_no_privileged_value_changes_an_action_and_no_agent_asks_for_one(name, changes, tmp_path):
    changes = changes | {"env.id": "varying:Secret", "env.kwargs.continuous": True}
    experiment, networks = store_run(tmp_path, name, changes)
    algorithm = experiment.algorithm()
    assert list(algorithm.task.parts) == ([] if name == "impala" else ["privileged"])

    def actions(secret, explore):
        torch.manual_seed(0)
        parts = dict.fromkeys(algorithm.task.parts, np.full((16, 1, 2), secret, np.float32))
        return (
            algorithm.policy(networks, explore)
            .act(Situation(SEEN[:, None], None, np.ones(16, bool), parts=parts), 0)
            .action
        )

    for explore in (Explore(np.random.default_rng(0), np.zeros(16)), None):
        assert np.array_equal(actions(0, explore), actions(np.nan, explore))
    expected = actions(0, None)
    assert len(np.unique(expected)) > 1
    expected = pytest.approx(expected.clip(-1, 1), abs=1e-5)
    assert repertory.load(tmp_path, sample=False).act_batch({"policy": SEEN}) == expected
    list(export(tmp_path, "latest", tmp_path / "policy.onnx", None, False))
    state = {"state": np.zeros((16, 8), np.float32)} if "algorithm.lstm" in changes else {}
    assert session(tmp_path / "policy.onnx")(observation=SEEN, **state)["action"] == expected
    with serving(tmp_path, experiment, networks) as client:
        assert client.act({"policy": SEEN}, explore=False, **state).action.clip(-1, 1) == expected


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_the_critic_learns_from_them(name, tmp_path):
    settings = RUN | SIZES[name] | {"env.kwargs.continuous": True, "learner.log_seconds": 1000}
    run = repertory.train(name, env="varying:Secret", settings=settings, out=tmp_path / "run", serial=True)
    _, networks, _ = open_checkpoint(run.path, "latest")
    seen = Parts({"observation": torch.zeros(2, 1, 2), "privileged": torch.tensor([[[0.0, 0]], [[1, 0]]])})
    if name == "ppo":
        network = networks["network"]
        values = network.values(network.normalizer(seen)[:, None], None)[:, 0]
    else:
        policy = repertory.load(run)._policy._policy
        values = (
            policy.critic(policy.actor.normalizer(seen), torch.zeros(2, 1)).mean(1)
            * policy.actor.reward_normalizer.scale
        )
    assert float(values[1] - values[0]) == pytest.approx(5, abs=1.5)
    with pytest.raises(repertory.InputError, match="critic sees more"):
        repertory.load(run).value({"policy": SEEN[0]})
    with pytest.raises(repertory.InputError, match=r"env\.privileged cannot change"):
        repertory.resume(run.path, settings={"env.privileged": [], "stop.updates": 999}, serial=True)


@pytest.mark.parametrize("has_state", [True, False])
def test_neither_the_state_nor_another_agents_view_changes_an_action(has_state, tmp_path):
    experiment, networks = store_run(tmp_path, "mappo", {"env.id": "varying:Relay", "env.kwargs.has_state": has_state})
    team = experiment.algorithm()

    def played(leak):
        torch.manual_seed(0)
        env, lineup = (
            type(team.run.env)(id="varying:Relay", kwargs={"leak": leak, "has_state": has_state}),
            lineup_of(team, networks),
        )
        taken, states = [], []
        with closing(Seats(env, member_tasks(team), 8)) as seats:
            seats.reset(np.random.SeedSequence(0))
            for _ in range(7):
                ((_, views, decision),) = seats.choose("shared", [lineup["shared"]], np.zeros((8, 2), int), 0)
                taken.append(np.stack([decision.action, decision.columns["log_probability"]]).reshape(2, 8, 2))
                states.append(views.situation.parts["privileged/state"])
                seats.step()
        return np.stack(taken), np.stack(states)

    (ours, _), (theirs, states) = played(0.0), played(3.0)
    assert np.array_equal(ours[..., 0], theirs[..., 0]) and not np.array_equal(ours[..., 1], theirs[..., 1])
    assert states.shape[-1] == (4 if has_state else 6) and (states[..., -1] == 3).all()


@pytest.mark.parametrize(
    ("env", "kwargs", "preset"),
    [
        ("varying:Relay", {}, "mappo"),
        ("varying:Relay", {"rivals": True}, "ppo-self-play"),
        ("cues:Pair", {}, "ppo-self-play"),
        ("openspiel:tiny_hanabi", {}, "mappo"),
        ("openspiel:kuhn_poker", {}, "ppo-self-play"),
    ],
)
def test_agents_that_share_their_rewards_get_mappo(env, kwargs, preset):
    assert choose_preset({}, {"env.id": env, "env.kwargs": kwargs}) == preset


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("mappo", {}),
        ("mappo", {"env.kwargs": {"has_state": False}, "env.policies": {"a": "first", "b": "second"}}),
        ("ppo-self-play", {"algorithm.pool_size": 1, "algorithm.pool_every": 5, "stop.updates": 100}),
    ],
)
def test_each_seat_remembers_in_training_evaluation_load_act_and_the_export(preset, changes, tmp_path):
    """Unrolls of 4 steps begin in mid-game, so the stored state matters."""
    run = repertory.train(preset, env="varying:Relay", settings=TEAM | changes, out=tmp_path / "run", serial=True)
    result = repertory.evaluate(run, 100)
    assert result["mean_return"] > 0.95 and result["is_success"] > 0.9
    assert any("elo" in key for key in result) == (preset != "mappo")
    if "env.policies" in changes:
        return
    agent, env = repertory.load(run, agent="second"), Relay()
    list(export(run.path, "latest", run.path / "policy.onnx", None))
    file = session(run.path / "policy.onnx")
    experiment, networks, _ = open_checkpoint(run.path, "latest")
    with serving(run.path, experiment, networks) as client:
        for seed in range(4):
            seen, state = env.reset(seed=seed)[0]["second"], np.zeros((1, 32), np.float32)
            agent.reset()
            for _ in range(3):
                probabilities = agent.probabilities(seen)
                agent.act(seen)
                served = client.act(seen[None], explore=False, task="second", state=state)
                outputs = file(observation=seen[None], agent=np.int64([1]), state=state)
                state = outputs["next_state"]
                assert served.next_state == pytest.approx(state, abs=1e-4)
                assert outputs["probabilities"][0] == pytest.approx(probabilities, abs=1e-4)
                seen = env.step({"first": 0, "second": 0})[0]["second"]
            assert probabilities.argmax() == env.cues[1]


def test_at_a_time_limit_a_seat_bootstraps_from_the_final_state_with_its_memory(stage):
    changes = {"env.id": "varying:Relay", "env.kwargs.cut_off": True, "actors.environments": 1, "learner.batch_size": 1}
    staged, rows = stage(changes | {"algorithm.unroll_length": 8, "algorithm.lstm": 2}, "mappo"), []
    actor, learner = (role(staged.experiment, staged.role_context()) for role in (Actor, Learner))
    with closing(actor), closing(learner):
        learner.on_update = lambda job, batches: rows.append(batches["unrolls"].data)
        while len(rows) < 2:
            turns(1, actor, learner)
    for data in rows:
        played = int((~data["last/shared"][0, :, 0]).nonzero().max()) + 1
        times = data["privileged/state/shared"][0, :played, 0, 2]
        assert times.diff().remainder(4).eq(1).all() and 3 in times
        assert data["first/shared"][0, :played, 0].equal(times == 0)
        assert data["cut_off/shared"][0, :played, 0].equal(times == 3)
        assert bool(data["state/shared"].any()) == (times[0] > 0) or times[0] == 3


def test_a_team_that_cannot_render_is_shown_as_an_agent_sees_it(tmp_path):
    store_run(tmp_path, "mappo", {"env.id": "varying:Relay"})
    frames = record_episode(tmp_path, "latest", 0).frames
    assert len({frame.tobytes() for frame in frames}) == 3


def test_a_repeated_command_keeps_the_algorithm_of_its_first_launch(tmp_path):
    settings = RUN | {"stop.updates": 1, "actors.environments": 4, "learner.batch_size": 4}
    options = {"env": "varying:Relay", "out": tmp_path / "run", "serial": True}
    repertory.train("ppo-self-play", settings=settings, **options)
    run = repertory.train(settings=settings | {"stop.updates": 2}, resume=True, **options)
    assert (run.status()["updates"], repertory.load(run, agent="first").algorithm.run.algorithm["name"]) == (
        2,
        "self-play",
    )


def test_an_openspiel_agent_with_memory_keeps_one_for_each_player(tmp_path):
    import pyspiel

    store_run(tmp_path, "mappo", {"env.id": "openspiel:tiny_hanabi"})
    both, second = repertory.load(tmp_path), repertory.load(tmp_path, agent="player_1")
    state = pyspiel.load_game("tiny_hanabi").new_initial_state().child(0).child(0)
    state.apply_action(both.act(state))
    assert both.probabilities(state) == pytest.approx(second.probabilities(state))
    assert "exploitability" not in repertory.evaluate(tmp_path, 4)
