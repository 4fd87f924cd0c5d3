"""Sets, graphs and texts, from training to the loaded agent, the export, data sets and outside clients."""

from functools import partial

import numpy as np
import pytest
from exported import serving, session, store_run
from varying import FORMS, RUN, SIZES, Orders, Pick, Spot

import repertory
from protocol.transport.packing import stored_bytes
from repertory._commands.export import export
from repertory.extend import word_numbers


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))

    def train(name, env, kwargs=None, changes=None, **options):
        settings = RUN | SIZES[name] | {"env.kwargs": kwargs or {}} | (changes or {})
        out = tmp_path / f"run-{len(list(tmp_path.glob('run-*')))}"
        return repertory.train(name, env=f"varying:{env}", settings=settings, out=out, serial=True, **options)

    return train


def score(agent, env, episodes=40):
    total = 0
    for seed in range(episodes):
        agent.reset()
        total += env.step(agent.act(env.reset(seed=seed)[0]))[1]
    return total / episodes


def exported_action(run, agent, observation):
    list(export(run.path, "latest", run.path / "policy.onnx", None, sample=False))
    frames = agent._observations.one(observation)
    inputs = {name: frames[name] for name in agent._observations.encoders}
    legal = {"legal": observation["action_mask"][None] > 0} if agent.algorithm.task.masked else {}
    return session(run.path / "policy.onnx")(**inputs, **legal)


@pytest.mark.parametrize(
    ("name", "form", "changes"),
    [
        *(("ppo", form, {}) for form in FORMS),
        ("ppo", "stacked", {"algorithm.lstm": 4}),
        ("ppo", "stacked", {"env.history": 2}),
        ("ppo", "stacked", {"algorithm.body": "varying:Scorer"}),
        ("impala", "table", {}),
        ("dqn", "stacked", {}),
        ("dqn", "table", {"algorithm.categorical": True, "algorithm.noisy": True}),
        ("dqn", "stacked", {"algorithm.body": "varying:Scorer"}),
    ],
)
def test_a_pointer_is_learned_and_works_on_larger_sets(train, name, form, changes):
    kwargs = {"form": form, "wait": form == "tuple"}
    run = train(name, "Pick", kwargs, changes | ({"stop.updates": 25} if form == "graph" else {}))
    agent = repertory.load(run, sample=False)
    if changes.keys().isdisjoint({"algorithm.lstm", "env.history"}):
        seen = Pick(**kwargs).reset(seed=1)[0]
        assert exported_action(run, agent, seen)["action"][0] == agent.act(seen)
    larger = kwargs | {"slots": 15, "least": 10}
    assert score(agent, Pick(**kwargs)) > 0.9
    assert score(agent, Pick(**larger)) > 0.9
    assert repertory.evaluate(run, 20, settings={"env.kwargs": larger}, sample=False)["mean_return"] > 0.85


@pytest.mark.parametrize(
    ("env", "given", "gamma"), [("Pick", {}, 0.997), ("Pick", {"algorithm.gamma": 0.5}, 0.5), ("Spot", {}, "auto")]
)
def test_ppo_looks_further_ahead_where_a_row_can_be_left_waiting(train, env, given, gamma):
    assert repertory.load(train("ppo", env, changes=given | {"stop.updates": 1})).algorithm.settings.gamma == gamma


def test_networks_that_fit_one_size_learn_too_and_refuse_another(train):
    run = train("r2d2", "Pick")
    agent = repertory.load(run)
    with pytest.raises(repertory.InputError, match="past the limit of 6"):
        repertory.evaluate(run, 1, settings={"env.kwargs": {"slots": 15, "least": 10}})
    assert score(agent, Pick()) > 0.9
    with pytest.raises(repertory.InputError, match=r"observation/jobs has \d+ rows, past the limit of 6"):
        score(agent, Pick(slots=15, least=10))


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
def test_a_pooled_sequence_may_be_empty_or_larger_than_the_limit_of_training(train, name):
    agent = repertory.load(train(name, "Spot", {"continuous": name == "sac"}), sample=False)
    assert score(agent, Spot(name == "sac")) > 0.9
    assert agent.act(np.float32([[1, 0.5]] * 100)) > 0 >= agent.act(np.float32([[0, 0.5]] * 5))


@pytest.mark.parametrize("own_space", [False, True])
def test_word_order_is_learned_and_exported(train, own_space):
    run = train("ppo", "Orders", {"own_space": own_space})
    agent = repertory.load(run, sample=False)
    assert score(agent, Orders(own_space)) == 1
    list(export(run.path, "latest", run.path / "policy.onnx", None, sample=False))
    numbers = np.int32([np.pad(word_numbers(text), (0, 12)) for text in Orders.TEXTS])
    outputs = session(run.path / "policy.onnx")(
        observation=np.float32([[1, 0]] * 2), **{"observation/mission": numbers}
    )
    assert outputs["action"].tolist() == [0, 1]
    assert agent.act({"gear": 0, "mission": "an order of many more words " * 9}) in (0, 1)


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [*(("Pick", {"form": form}) for form in FORMS[2:]), ("Spot", {}), ("Orders", {"own_space": True})],
)
def test_a_recorded_data_set_is_cloned(train, env, kwargs):
    record = pytest.importorskip("repertory._commands.record_dataset").record
    record(
        train("ppo", env, kwargs, {"stop.updates": 25 if kwargs.get("form") == "graph" else 12}).path,
        "sets-v0",
        100,
        sample=False,
    )
    clone = repertory.load(train("bc", env, kwargs, dataset="sets-v0"), sample=False)
    assert score(clone, {"Pick": Pick, "Spot": Spot, "Orders": Orders}[env](**kwargs)) > 0.85


def test_replay_holds_only_the_rows_that_exist_and_a_resume_reads_them(train):
    def journal_bytes(limit):
        run = train("dqn", "Spot", changes={"env.max_rows": limit, "stop.updates": 2})
        size = sum(path.stat().st_size for path in run.path.glob("replay/tables/*/*.segment"))
        assert repertory.resume(run.path, settings={"stop.updates": 4}, serial=True).status()["updates"] == 4
        return size

    assert journal_bytes(500) < 1.5 * journal_bytes(5)
    assert stored_bytes(np.zeros((1, 500, 3), np.float32), compressed=True) < 60


def test_a_run_on_more_rows_starts_from_all_the_weights_of_one_on_fewer(train):
    small = train("ppo", "Pick")
    larger = {"slots": 15, "least": 10}
    run = train("ppo", "Pick", larger, {"stop.updates": 1, "learner.learning_rate": 1e-9}, init_from=small.path)
    assert score(repertory.load(run, sample=False), Pick(**larger)) > 0.9


def test_a_table_stays_flat_for_a_users_own_actors_and_in_a_run_that_starts_from_theirs(train):
    flat = train("dqn", "Pick", {"form": "table"}, {"actors.serve_act": True, "stop.updates": 1})
    warm = train("dqn", "Pick", {"form": "table"}, {"stop.updates": 1}, init_from=flat.path)
    assert [repertory.load(run).algorithm.task.frame.shape for run in (flat, warm)] == [(18,), (18,)]


@pytest.mark.parametrize("form", FORMS)
def test_outside_clients_get_the_actions_of_the_loaded_agent(form, tmp_path):
    changes = {"env.id": "varying:Pick", "env.kwargs.form": form, "env.sets.jobs": "picked", "actors.serve_act": True}
    experiment, networks = store_run(tmp_path, "dqn", changes | {"algorithm.epsilon": 0})
    agent, views = repertory.load(tmp_path), [Pick(form).reset(seed=seed)[0] for seed in range(8)]
    expected = agent.act_batch(views).tolist()
    assert len(set(expected)) > 1
    with serving(tmp_path, experiment, networks) as client:
        for view, action in zip(views, expected, strict=True):
            with client.episode() as episode:
                assert episode.start(view) == action
        encoded = [agent._observations.one(view) for view in views]
        arrays = {name: np.concatenate([one[name] for one in encoded]) for name in experiment.algorithm().task.parts}
        act = partial(client.act, legal=np.stack([view["action_mask"] > 0 for view in views]), explore=False)
        assert act(arrays).action.tolist() == expected
        if form == "graph":
            with pytest.raises(repertory.InputError, match="links a node outside"):
                act(arrays | {"observation/jobs/edges": 9 * arrays["observation/jobs/edges"]})


def test_a_task_that_exists_only_outside_may_declare_sets(tmp_path):
    declared = {"jobs": {"type": "Sequence", "space": [2]}, "map": {"type": "Graph", "node_space": [1]}}
    changes = {"env.id": "Repertory/Outside-v0", "env.kwargs": {"observation": declared, "actions": 4, "masked": True}}
    experiment, networks = store_run(tmp_path, "dqn", changes | {"env.sets.jobs": "picked", "actors.count": 0})
    with serving(tmp_path, experiment, networks) as client, client.episode() as episode:
        view = {"jobs": [[1, 2], [3, 4]], "map": ([[0], [1]], None, [[0, 1]])}
        assert episode.start(view, action_mask=[0, 1, 0, 0]) == 1
