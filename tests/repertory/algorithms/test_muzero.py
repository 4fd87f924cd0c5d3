import io
import time

import numpy as np
import pytest
import torch
from boards import after, game_of, scrambled, searched, uniform
from harness import Stage, metrics, optimizer_steps, turns

import repertory
from actors.actor import Actor
from actors.environments.boards import situation_of
from deploy.placement import Placement
from learner.loop import Learner
from learner.update import TrainingContext
from protocol.interfaces.game import OVER
from protocol.interfaces.task import Situation
from protocol.tables import Window
from repertory._api.evaluation import evaluate
from repertory._api.loading import open_checkpoint
from repertory._commands.play import play
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings
from repertory._launch.resume import prepare_resume
from repertory.algorithms.symmetry import RandomSymmetry
from repertory.networks.inference import Inference
from repertory.search.learned import LearnedModel
from repertory.search.loop import SearchSettings, search

TINY = {
    "algorithm": {"width": 8, "simulations": 4, "evaluation_simulations": 4, "td_steps": 3},
    "algorithm.chunk_length": 10,
    "actors.environments": 8,
    "replay.min_size": 50,
    "learner": {"batch_size": 16, "device": "cpu", "publish_every": 10},
    "evaluation.episodes": 0,
    "stop": {"steps": 0, "score": float("inf"), "minutes": 0},
}
IMAGES = {"env": {"id": "games:Noise-v0", "kwargs": {"shape": [6, 6, 3]}, "history": 2}}
EVERYTHING = {"algorithm.consistency_weight": 1, "algorithm.entropy_bonus": 0.1, "algorithm.blocks": 2}


@pytest.fixture
def stage(tmp_path):
    stages = []

    def start(changes=None, preset="muzero-cartpole"):
        stages.append(Stage(tmp_path, build_experiment(read_settings(preset, TINY | (changes or {})))))
        stages[-1].publish(stages[-1].algorithm.networks())
        return stages[-1]

    yield start
    for one in stages:
        one.server.close()


def batch_for(staged, job, device="cpu"):
    turns(30, Actor(staged.experiment, staged.role_context()))
    read, context = job.reads["steps"], TrainingContext(staged.algorithm.run.learner, torch.device(device))
    return context, context.to_device(staged.sample(read.count, read.windows, read.fields))


def randomised(networks):
    """Give the networks random weights. Heads start at 0, which would hide most faults."""
    torch.manual_seed(0)
    networks.load_state_dict({name: 0.2 * torch.randn_like(p) for name, p in networks.named_parameters()}, strict=False)
    return networks


def searched_in_the_rules(game, states, evaluate, rule, simulations, temperature=None):
    """MuZero's search, with the game's states as its hidden states. An illegal move leaves a state as it is."""

    def predict(hidden):
        positions = game.inspect(hidden)
        logits, value = evaluate(positions.observation)
        return hidden, np.where(positions.legal(game.actions), logits, -1e9), value * (positions.mover != OVER)

    def recurrent(hidden, moves):
        hidden, moves = hidden.numpy(), moves.numpy()
        before = game.inspect(hidden)
        legal = before.legal(game.actions)[np.arange(len(moves)), moves]
        hidden[legal] = game.play(hidden[legal], moves[legal])
        now = game.inspect(hidden)
        outputs = (*predict(hidden), before.side * (now.score - before.score), before.side * now.side)
        return [torch.from_numpy(output) for output in outputs]

    roots, random = game.adopt(states), np.random.default_rng(0)
    model = LearnedModel(lambda _: [*map(torch.from_numpy, predict(roots))], recurrent, 1.0, 1.0, torch.device("cpu"))
    tree = model.root(situation_of(game, roots, game.inspect(roots), np.ones(len(roots), bool)), random)
    settings = SearchSettings(
        rule=rule, evaluation_rule=rule, simulations=simulations, evaluation_simulations=simulations
    )
    return search(model, tree, settings, game.actions, random, temperature and np.full(len(states), temperature))


@pytest.mark.parametrize("rule", ["puct", "gumbel"])
@pytest.mark.parametrize("temperature", [None, 1.0])
def test_with_the_true_rules_as_its_model_the_search_is_alphazeros(rule, temperature):
    game = game_of("connect_four", rows=8, x_in_row=6)  # so that no search meets an end, which AlphaZero's would prove
    states = [after(game, [first, second]) for first in range(7) for second in range(7)]
    ours = searched_in_the_rules(game, states, scrambled(game), rule, 40, temperature)
    theirs, _ = searched(game, states, scrambled(game), rule, 40, temperature)
    assert ours.move.tolist() == theirs.move.tolist()
    assert len(set(ours.move)) == 7
    assert ours.policy == pytest.approx(theirs.policy, abs=1e-6)


@pytest.mark.parametrize("rule", ["puct", "gumbel"])
def test_with_the_true_rules_it_takes_the_win_and_blocks_the_loss(rule):
    game = game_of("tic_tac_toe")
    states = [after(game, [0, 3, 1, 4]), after(game, [0, 4, 1])]
    ours = searched_in_the_rules(game, states, uniform(game), rule, 800)
    assert ours.move.tolist() == searched(game, states, rule=rule)[0].move.tolist() == [2, 2]


@pytest.mark.parametrize("body", ["mlp", "conv", "resnet"])
def test_onnxruntime_gives_torchs_answers_for_each_body(stage, body):
    model = (
        randomised(stage(IMAGES | {"algorithm.body": body}).algorithm.networks())["model"].eval().requires_grad_(False)
    )
    frames = torch.randint(255, (70, 2, 6, 6, 3), dtype=torch.uint8)
    inputs = {"initial": [frames], "recurrent": [model.initial(frames)[0], torch.randint(2, (70,))]}
    for method, given in inputs.items():
        ours, theirs = Inference(model, method).tensors(*given), getattr(model, method)(*given)
        torch.testing.assert_close(ours, list(theirs), atol=2e-3, rtol=2e-3)


def test_the_root_keeps_to_legal_moves_and_takes_an_empty_mask(stage):
    algorithm = stage({"env.id": "games:Masked-v0"}).algorithm
    legal = np.array([[0, 0, 1, 0], [0, 0, 0, 0], [0, 1, 0, 1]], bool)
    policy = algorithm.policy(randomised(algorithm.networks()).eval(), None)
    decision = policy.act(Situation(np.ones((3, 1, 5), np.float32), legal, np.ones(3, bool)), 1.0)
    assert decision.action[0] == 2 and decision.action[2] in (1, 3)
    assert decision.columns["policy"].sum(1, where=legal) == pytest.approx([1, 0, 1], abs=1e-3)


def test_the_losses_and_gradients_equal_a_step_by_step_unroll(stage):
    staged = stage({"env.id": "games:Counting-v0", "env.kwargs.ending": [False, True], "algorithm.gamma": 0})
    networks = randomised(staged.algorithm.networks())
    job, model = staged.algorithm.jobs(networks)["model"], networks["model"]
    data = batch_for(staged, job)[1].data
    terms, plain = job.terms(data)[0], {"value_loss": 0, "reward_loss": 0, "policy_loss": 0, "entropy": 0}
    for item in range(16):
        state = model.representation(data["observation"][item, :1])
        for k in range(4):
            reward, weight = data["reward"][item, k : k + 1], 1 / 3 if k else 1
            if data["last"][item, k]:
                break
            logits, value = model.predict(state)
            plain["value_loss"] += weight * model.support.loss(value, reward)[0]
            plain["policy_loss"] -= weight * data["policy"][item, k].float() @ logits[0].log_softmax(0)
            plain["entropy"] += weight * torch.distributions.Categorical(logits=logits[0]).entropy()
            if k < 3:
                halved = state.clone()
                halved.register_hook(lambda gradient: gradient / 2)
                state = model.dynamics(halved, data["action"][item, k : k + 1])
                plain["reward_loss"] += model.support.loss(model.transition(state)[0], reward)[0] / 3
    assert data["last"][:, :4].any()
    torch.testing.assert_close({name: term.sum() for name, term in terms.items()}, plain)
    ours, theirs = (sum(part.sum() for part in parts.values()) for parts in (terms, plain))
    gradients = (torch.autograd.grad(loss, list(model.parameters())) for loss in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("body", ["conv", "resnet"])
def test_reconstruction_scores_each_unrolled_state_against_the_board_that_it_stands_for(stage, body):
    staged = stage({"algorithm.body": body, "algorithm.quantize": False}, "muzero-connect-four")
    networks = randomised(staged.algorithm.networks())
    job, model = staged.algorithm.jobs(networks)["model"], networks["model"]
    data = batch_for(staged, job)[1].data
    plain = torch.zeros(16)
    for item in range(16):
        state = model.representation(data["observation"][item, :1])
        for k in range(4):
            if data["last"][item, k]:
                break
            decoded = torch.distributions.Bernoulli(logits=model.reconstruct(state)[0])
            plain[item] -= decoded.log_prob(data["observation"][item, k, 0].float()).sum() / 42 / (3 if k else 1)
            state = model.dynamics(state, data["action"][item, k : k + 1]) if k < 3 else None
    assert data["last"][:, :4].any()
    torch.testing.assert_close(job.terms(data)[0]["reconstruction_loss"], plain)


def test_importance_weights_multiply_each_items_loss_and_the_bonus_pays_for_entropy(stage):
    weights = {"value_weight": 0, "reward_weight": 0, "entropy_bonus": 2, "importance_exponent": 1}
    staged = stage({"env.id": "games:Probe-v0", "env.kwargs.endless": True, "algorithm": TINY["algorithm"] | weights})
    job, seen = staged.algorithm.jobs(staged.algorithm.networks())["model"], []
    context, batch = batch_for(staged, job)
    batch.probability, context.optimize = torch.tensor([0.1, 0.2] * 8), lambda loss, *_: seen.append(loss.item())
    context.run(job, {"steps": batch})
    # A uniform policy over two actions: log 2 for the root and as much for the unrolled steps, less twice that.
    assert seen == pytest.approx([-2 * np.log(2) * (1 + 0.5) / 2], abs=1e-3)


def test_a_reflection_moves_the_actions_with_the_boards():
    game = game_of("tic_tac_toe")
    frames = game.inspect(game.adopt([after(game, [0, 1]), after(game, [0, 1, 5])])).observation
    data = {"observation": torch.from_numpy(frames).expand(100, -1, -1, -1, -1), "action": torch.full((100, 1), 5)}
    moved = RandomSymmetry(game.symmetries, torch.device("cpu"))(data)
    taken = moved["observation"][..., :2].any(-1).flatten(2).int()
    assert moved["action"][:, 0].equal((taken[:, 1] - taken[:, 0]).argmax(1))
    assert set(moved["action"][:, 0].tolist()) == {1, 3, 5, 7}


@pytest.mark.parametrize(("device", "precision"), [("meta", "float32"), ("cpu", "bfloat16")])
@pytest.mark.parametrize("body", ["conv", "resnet"])
def test_a_step_stays_on_its_device_and_gives_float32_losses(stage, body, device, precision):
    staged = stage(EVERYTHING | {"algorithm.body": body, "learner.precision": precision}, "muzero-connect-four")
    job = staged.algorithm.jobs(staged.algorithm.networks().to(device))["model"]
    context, batch = batch_for(staged, job, device)
    losses = context.run(job, {"steps": batch}).metrics
    assert len(losses) == 7
    assert {(loss.device.type, loss.dtype) for loss in losses.values()} == {(device, torch.float32)}


def test_an_endless_episode_reaches_replay_while_it_is_played(stage):
    staged = stage({"env.id": "games:Probe-v0", "env.kwargs.endless": True, "algorithm.reanalyse": 0})
    turns(40, Actor(staged.experiment, staged.role_context()))
    assert staged.status().results is None
    assert staged.sample(500, {"value": Window(tuple(range(7)))}).mask["value"].all()
    assert staged.status().tables["steps"].size == 8 * 30


def test_reanalyse_takes_its_share_and_rewrites_policies_and_values_with_the_latest_weights(stage, monkeypatch):
    changes = {"algorithm.reanalyse": 0.8, "actors.environments": 32, "replay.samples_per_insert": 0}
    staged = stage(
        changes
        | {
            "env.id": "games:Probe-v0",
            "env.kwargs.endless": True,
            "env.kwargs.reward": 0,
            "algorithm.prioritized": False,
        }
    )
    actor, reanalysed = Actor(staged.experiment, staged.role_context()), []
    update = actor._replay.update
    monkeypatch.setattr(actor._replay, "update", lambda *given: reanalysed.append(given[1]) or update(*given))
    turns(20, actor)
    untrained = staged.sample(2000)
    assert np.abs(untrained.data["value"]).max() < 1e-3

    staged.publish(randomised(staged.algorithm.networks()))
    turns(15, actor)
    reanalysed.clear()
    played = actor._heartbeat.work
    turns(30, actor)
    assert sum(map(len, reanalysed)) == pytest.approx(4 * (actor._heartbeat.work - played), abs=256)
    now = staged.sample(5000)
    rewritten = np.isin(now.ids, np.intersect1d(untrained.ids, np.concatenate(reanalysed)))
    assert rewritten.any()
    assert np.abs(now.data["value"][rewritten]).min() > 1e-3
    assert (now.data["policy"][rewritten] != 0.5).all()
    assert staged.status().tables["steps"].sampled == 0


def test_the_learner_writes_priorities(stage):
    staged = stage()
    learner, actor = Learner(staged.experiment, staged.role_context()), Actor(staged.experiment, staged.role_context())
    turns(20, actor)
    before = staged.sample(2000)
    turns(12, learner)
    now = staged.sample(2000)
    assert now.table_size == before.table_size
    assert set(now.probability) != set(before.probability)


@pytest.mark.slow
def test_it_learns_who_moves_next_in_a_game_of_repeated_turns_and_plays_it(tmp_path, monkeypatch, capsys):
    """In a row of two boxes, the second player closes the first with move 5, and moves again."""
    own = {"width": 64, "body": "mlp", "simulations": 4, "unroll_steps": 1, "consistency_weight": 0}
    changes = {"algorithm": own, "learner.batch_size": 64, "actors.environments": 64, "learner.learning_rate": 0.01}
    name = "openspiel:dots_and_boxes(num_rows=1,num_cols=2)"
    run = repertory.train(
        "muzero-tic-tac-toe", out=tmp_path, env=name, settings=TINY | changes | {"stop.updates": 400}, serial=True
    )
    experiment, networks, _ = open_checkpoint(tmp_path, "latest")
    algorithm = experiment.algorithm()
    policy = algorithm.policy(networks, None)
    game, model = algorithm.task.game, policy._model
    states = game.adopt([after(game, [0, 2, 4])] * 2)
    model.root(situation_of(game, states, game.inspect(states), np.ones(2, bool)), np.random.default_rng(0))
    stays, changes = model.expand(np.arange(2), np.array([5, 1])).discount
    assert stays > 0.5 and changes < -0.5

    assert {"value_loss", "reward_loss", "policy_loss", "entropy", "mean_return"} <= metrics(run, "learner")[-1].keys()
    assert evaluate(tmp_path, "latest", 10, 0, "mcts:2")["episodes"] == 10
    monkeypatch.setattr("sys.stdin", io.StringIO("quit\n"))
    play(tmp_path, "latest", None, second=True)
    assert "value for the agent" in capsys.readouterr().out


@pytest.mark.slow
def test_it_learns_a_masked_gymnasium_task_with_reanalyse_and_resumes(tmp_path):
    changes = {"algorithm.width": 32, "algorithm.value_limit": 4, "learner.batch_size": 64, "stop.updates": 200}
    changes |= {"algorithm.gamma": 0, "algorithm.unroll_steps": 1, "learner.learning_rate": 0.01}
    run = repertory.train("muzero-cartpole", out=tmp_path, env="games:Masked-v0", settings=TINY | changes, serial=True)
    assert evaluate(tmp_path, 0, 50, 0)["mean_return"] < 2.6
    assert evaluate(tmp_path, "latest", 50, 0)["mean_return"] > 3.6
    assert repertory.load(run, simulations=0).act([1, 1, 0, 0, 1], [1, 1, 0, 0]) in (0, 1)
    prepare_resume(run, {"stop.updates": 205}, None, time.monotonic()).supervise(Placement(serial=True))
    assert optimizer_steps(tmp_path / "checkpoints/latest", "model/adam") == 205


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"env.id": "openspiel:pig"}, "pig has chance"),
        ({"env.id": "boards:Gamble"}, "Gamble has chance"),
        ({"env.id": "openspiel:kuhn_poker"}, "hidden information"),
        ({"env.id": "Pendulum-v1"}, "Box"),
        ({"algorithm.body": "conv"}, "shows a vector"),
        ({"algorithm.body": "resnet", "env.id": "games:Noise-v0"}, "Use 'conv'"),
    ],
)
def test_what_it_lacks_is_refused_by_name(tmp_path, changes, cause):
    with pytest.raises(repertory.InputError, match=cause):
        repertory.train("muzero-cartpole", out=tmp_path / "run", settings=changes, serial=True)
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_it_searches_reanalyses_and_learns_on_a_gpu(stage):
    staged = stage(IMAGES | EVERYTHING | {"learner.device": "cuda", "actors.device": "cuda"})
    learner, actor = Learner(staged.experiment, staged.role_context()), Actor(staged.experiment, staged.role_context())
    turns(100, actor, learner)
    learner.close()
    assert actor._runners[0]._rollout._policy._model.hidden.is_cuda
    assert np.isfinite(metrics(staged.folder.path, "learner")[-1]["value_loss"])
