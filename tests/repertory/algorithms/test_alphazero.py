"""AlphaZero and MPV: their targets and losses, self-play, evaluation and play."""

import io
import json
import math
import time

import numpy as np
import pytest
import torch
from boards import EXAMPLES, Flat, after, game_of, tiny_algorithm, train_tiny
from harness import Stage, command, experiment_of, metrics, optimizer_steps, train_small, turns

import repertory
from actors.actor import Actor
from actors.chunker import EpisodeChunker
from actors.environments.boards import Boards
from actors.evaluation.ratings import Ladder
from actors.evaluation.scoring import ScorerContext
from deploy.placement import Placement
from learner.loop import Learner
from learner.update import TrainingContext
from protocol.formats.checkpoint import Checkpoint
from protocol.interfaces.policy import Explore
from protocol.messages import Sample
from protocol.tables import Batch
from protocol.transport.client import read_batch
from repertory._api.evaluation import evaluate
from repertory._commands.check import rehearse
from repertory._commands.play import play
from repertory._launch.config import preset_names
from repertory._launch.resume import prepare_resume
from repertory.algorithms.alphazero import final_rows, value_targets


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The folder of a run that has learned tic-tac-toe for 500 updates."""
    changes = {"algorithm.width": 64, "algorithm.simulations": 16, "actors.environments": 64, "learner.batch_size": 64}
    more = {"stop.updates": 500, "actors.opening_moves": 4, "evaluation.episodes": 10, "evaluation.share": 0.3}
    return train_tiny(tmp_path_factory.mktemp("run"), changes | more).path


def rows_of(moves, changes, search_value=0.25):
    """Replay's rows for a game with these moves, in which every search returned `search_value`."""
    algorithm = tiny_algorithm(changes)
    chunker = EpisodeChunker(1000)
    boards = Boards(algorithm.game, 1, algorithm.run.env.max_moves)
    boards.reset(np.random.SeedSequence(0))
    for move in [*moves, 0]:
        columns = {"policy": np.zeros((1, boards.actions), np.float16), "value": np.array([search_value])}
        chunker.append(boards.step(np.array([move])) | columns)
    return algorithm.record(chunker.take())["positions"].rows


def targets_of(moves, changes):
    return rows_of(moves, changes)["value"].tolist()


def test_value_targets_alternate_with_the_mover():
    assert targets_of([0, 3, 1, 4, 2], {"algorithm.outcome_weight": 1}) == [1, -1, 1, -1, 1]


def test_value_targets_keep_their_sign_over_a_repeated_turn():
    """The second player closes the first box, moves again and closes the other."""
    changes = {"env.id": "openspiel:dots_and_boxes(num_rows=1,num_cols=2)", "algorithm.outcome_weight": 1}
    assert targets_of([0, 2, 4, 1, 3, 5, 6], changes) == [-1, 1, -1, 1, -1, 1, 1]


def test_a_truncated_game_bootstraps_from_the_searchs_value():
    assert targets_of([0, 3], {"algorithm.outcome_weight": 1, "env.max_moves": 2}) == [0.25, -0.25]


def test_lambda_mixes_the_outcome_with_the_searchs_values():
    reward = np.array([0.0, 1, 0])
    discount = np.array([-1.0, 0, 0])
    last = np.array([False, False, True])
    assert value_targets(reward, discount, last, np.array([0.2, 0.6, 0]), 0.5)[:2] == pytest.approx([-0.3, 0.8])


def test_the_three_losses_are_as_the_paper_has_them():
    algorithm = tiny_algorithm({"algorithm.l2": 0.5})
    networks = algorithm.networks().requires_grad_(False)
    for parameter in networks.parameters():
        parameter.zero_()
    networks["network"].head.bias[1:4] = torch.tensor([0, np.log(3), 1000])
    networks["network"].stem.weight[0, 0] = 3
    data = {
        "observation": torch.zeros(1, 3, 3, 8),
        "legal": torch.arange(9)[None] < 2,
        "policy": torch.eye(9)[:1],
        "value": torch.tensor([-0.5]),
    }
    losses = {name: float(loss) for name, loss in algorithm.jobs(networks)["network"].losses(data).items()}
    assert losses == pytest.approx({"policy_loss": np.log(4), "value_loss": 0.25, "l2_loss": 4.5})


def test_a_rows_final_position_is_that_of_its_players_last_move():
    """Two games: the first has a repeated turn, and the second is cut off."""
    discount = np.array([-1.0, 1, -1, 0, 0, -1, -1, -1, 0])
    last = np.array([0, 0, 0, 0, 1, 0, 0, 0, 1], bool)
    assert final_rows(discount, last)[~last].tolist() == [3, 2, 2, 3, 7, 6, 7]


def test_the_final_position_is_recorded_turned_with_the_board_and_scored_plane_by_plane():
    changes = {"algorithm.final_weight": 1, "algorithm.body": "resnet"}
    algorithm, rows = tiny_algorithm(changes), rows_of([0, 3, 1, 4, 2], changes)
    assert (rows["final"] == rows["observation"][[4, 3, 4, 3, 4]]).all()

    networks = algorithm.networks().requires_grad_(False)
    job, head = algorithm.jobs(networks)["network"], networks["network"].final
    data = job.reflect({name: torch.from_numpy(column[[4] * 50]) for name, column in rows.items()})
    assert data["final"].equal(data["observation"]) and len(data["final"].unique(dim=0)) > 1

    head.weight.zero_()
    head.bias.fill_(np.log(3))  # so that every plane of every cell is set with probability 3/4
    marked = rows["final"][4].sum()
    expected = (marked * np.log(4 / 3) + (72 - marked) * np.log(4)) / 9
    assert float(job.losses(data)["final_loss"]) == pytest.approx(expected)


@pytest.mark.parametrize("changes", [{"algorithm.body": "mlp"}, {"env.kwargs.openspiel_planes": True}])
def test_a_preset_with_a_final_loss_still_takes_other_bodies_and_planes(changes):
    algorithm = tiny_algorithm(changes | {"env.id": "openspiel:othello"}, "alphazero-othello")
    data = {name: torch.from_numpy(np.ones((2, *f.shape), f.dtype)) for name, f in algorithm.fields.items()}
    losses = algorithm.jobs(algorithm.networks())["network"].losses(data)
    assert list(losses) == ["policy_loss", "value_loss", "l2_loss"]


@pytest.mark.parametrize("preset", ["alphazero-connect-four", "muzero-connect-four"])
@pytest.mark.parametrize("self_play", [True, False])
def test_only_self_play_is_quantized(preset, self_play):
    def values(quantize):
        changes = {"env.id": "openspiel:connect_four", "algorithm.quantize": quantize, "learner.precision": "float32"}
        algorithm = tiny_algorithm(
            changes | {"algorithm.simulations": 99, "algorithm.evaluation_simulations": 99}, preset
        )
        torch.manual_seed(0)
        networks = algorithm.networks().eval().requires_grad_(False)
        for parameter in networks.parameters():
            parameter.normal_(0, 0.1)
        boards = Boards(algorithm.task.game, 4, 42)
        boards.reset(np.random.SeedSequence(0))
        policy = algorithm.policy(networks, Explore(np.random.default_rng(0), np.zeros(4)) if self_play else None)
        return policy.act(boards.situation, 0).columns["value"].tolist()

    assert (values(True) != values(False)) == self_play


def test_a_symmetry_transforms_the_policy_and_the_mask_with_the_board():
    algorithm = tiny_algorithm()
    frame = algorithm.game.inspect(algorithm.game.adopt([after(algorithm.game, [0, 1])])).observation
    frames = torch.from_numpy(frame.repeat(200, axis=0))
    data = {"observation": frames, "legal": frames[..., 6].flatten(1), "policy": frames[..., 1].flatten(1)}
    moved = algorithm.jobs(algorithm.networks())["network"].reflect(data)
    assert len(moved["observation"].unique(dim=0)) == 8
    assert moved["legal"].equal(moved["observation"][..., 6].flatten(1))
    assert moved["policy"].equal(moved["observation"][..., 1].flatten(1))


def test_the_temperature_drops_to_zero_after_its_moves():
    algorithm = tiny_algorithm({"algorithm.temperature_moves": 1, "algorithm.simulations": 1})
    boards = Boards(algorithm.game, 50, 9)
    boards.reset(np.random.SeedSequence(0))
    policy = algorithm.policy(algorithm.networks().eval(), Explore(np.random.default_rng(0), np.zeros(50)))
    assert len(set(policy.act(boards.situation, 0).action)) > 1
    boards.step(np.zeros(50, np.int64))
    assert len(set(policy.act(boards.situation, 0).action)) == 1


@pytest.mark.slow
def test_self_play_teaches_the_bare_network_to_beat_a_rollout_search(run):
    untrained, trained = (evaluate(run, which, 100, 0, "mcts:5", 0)["mean_return"] for which in (0, "latest"))
    assert trained > max(0.3, untrained + 0.4)
    assert {"policy_loss", "value_loss", "l2_loss"} <= metrics(run, "learner")[-1].keys()


@pytest.mark.slow
def test_the_evaluator_plays_mcts_and_earlier_weights_and_logs_an_elo(run):
    last, matches = metrics(run, "evaluation")[-1], metrics(run, "match")
    assert last["wins"] + last["draws"] + last["losses"] == 10
    assert 0 < last["elo_interval"] < 2000
    assert any("opponent_step" in row for row in matches)
    assert "against MCTS 10: " in (run / "learner.log").read_text()


@pytest.mark.slow
def test_the_ladder_climbs_while_the_agent_wins_and_remembers_its_place(tmp_path):
    algorithm = tiny_algorithm({"env.id": "openspiel:connect_four"})
    game, stage = algorithm.game, Stage(tmp_path, experiment_of(algorithm))

    def assess(step, simulations):
        heartbeat = Actor(stage.experiment, stage.role_context())._heartbeat
        context = ScorerContext(stage.role_context(), np.random.SeedSequence(0), heartbeat, lambda: 0)
        ladder = Ladder(algorithm, algorithm.networks(), context)
        bot = game.rollout_search(simulations, 0)
        ladder._player = lambda states: [bot(state) for state in states]
        list(ladder(step, 10, None))
        return [row["opponent_simulations"] for row in metrics(tmp_path, "match") if row["step"] == step]

    climbed = assess(1, 300)
    assert climbed[:3] == [10, 30, 100]
    assert assess(2, 2) == climbed[-1:]
    stage.server.close()


@pytest.mark.slow
def test_a_loaded_agent_takes_a_pyspiel_state(run):
    game = game_of("tic_tac_toe")
    agent, state = repertory.load(run, simulations=200), after(game, [0, 4, 1])
    agent.reset()
    assert (agent.act(state), state.history()) == (2, [0, 4, 1])
    assert repertory.load(run, simulations=0).act(state) in state.legal_actions()
    for wrong, cause in ((after(game, [0, 3, 1, 4, 2]), "game is over"), (np.zeros(9), "pyspiel.State")):
        with pytest.raises(repertory.InputError, match=cause):
            agent.act(wrong)


@pytest.mark.slow
def test_eval_plays_two_runs_and_refuses_another_game(run, tmp_path):
    result = json.loads(command("eval", run, "--against", run, "--episodes", 20, "--json").stdout)
    assert (result["wins"], result["elo"], result["episodes"]) == (result["losses"], 0, 20)
    other = train_tiny(tmp_path, {"env.id": "openspiel:nim", "stop.updates": 1})
    for against, cause in ((str(other.path), "plays another game"), ("mcts:x", "from 2 to")):
        with pytest.raises(repertory.InputError, match=cause):
            evaluate(run, "latest", 2, 0, against)


@pytest.mark.slow
def test_play_shows_the_agents_thinking_and_asks_again_after_a_bad_move(run, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("banana\n\n9\n x(0, 0) \n0\n" + "\n".join(map(str, range(9)))))
    play(run, "latest", 200, second=False)
    shown = capsys.readouterr().out
    assert all(f"{typed!r} is not a legal move" in shown for typed in ("banana", "", "9", "0"))
    assert "x..\n...\n..." in shown
    assert "preferences: o(" in shown
    assert "value for the agent: " in shown
    assert shown.endswith(("The agent wins.\n", "A draw.\n"))


@pytest.mark.slow
def test_a_serial_run_repeats_exactly_and_resumes(tmp_path):
    changes = {"env.id": "openspiel:pig(winscore=10)", "algorithm.rule": "puct"}
    one, other = (Checkpoint.read(train_tiny(tmp_path / name, changes).path / "checkpoints/latest") for name in "ab")
    assert all(one.networks[name].equal(other.networks[name]) for name in one.networks)
    prepare_resume(tmp_path / "a", {"stop.updates": 50}, None, time.monotonic()).supervise(Placement(serial=True))
    assert optimizer_steps(tmp_path / "a/checkpoints/latest", "network/adam") == 50


def test_a_game_is_stored_under_the_weights_of_its_first_move(tmp_path):
    stage = Stage(tmp_path, experiment_of(tiny_algorithm({"replay.min_size": 1})))
    actor = Actor(stage.experiment, stage.role_context())
    stage.publish(stage.algorithm.networks())
    while not actor._heartbeat.work:
        actor.step(0.0)
    stage.publish(stage.algorithm.networks())
    while not stage.status().env_steps:
        actor.step(0.0)
    batch = read_batch(stage.client.channel.call(Sample("positions", 50)))
    assert (actor._weights.info.version, set(batch.data["weights_version"])) == (2, {1})
    stage.server.close()


def test_a_sweeping_learner_publishes_once_for_each_pass(tmp_path):
    changes = {"algorithm.sweep": True, "learner.publish_every": 0, "replay.samples_per_insert": 0}
    stage = Stage(tmp_path, experiment_of(tiny_algorithm(changes)))
    actor = Actor(stage.experiment, stage.role_context())
    stage.publish(stage.algorithm.networks())
    turns(60, actor)
    learner = Learner(stage.experiment, stage.role_context())  # only now, as it begins its first pass at once
    status = stage.status()
    batches = math.ceil(status.tables["positions"].size / 16)
    seen = {}
    while learner._context.updates < 3 * batches + 1:
        learner.step(0.0)
        seen[stage.status().weights_version] = learner._publisher._published
    assert batches > 15
    assert [updates // batches for updates in seen.values()] == [0, 1, 2, 3]
    stage.server.close()


def test_the_large_network_may_have_a_body_of_your_own():
    algorithm = tiny_algorithm({"algorithm.large_body": "boards:Flat"}, "mpv-connect-four")
    networks = algorithm.networks().eval().requires_grad_(False)
    has_own_body = {name: any(isinstance(part, Flat) for part in networks[name].modules()) for name in networks}
    assert has_own_body == {"small": False, "large": True}
    boards = Boards(algorithm.game, 3, 9)
    boards.reset(np.random.SeedSequence(0))
    decision = algorithm.policy(networks, None).act(boards.situation, 0)
    assert decision.columns["policy"].sum(1) == pytest.approx([1, 1, 1], abs=0.01)


@pytest.mark.slow
def test_every_fourth_batch_trains_the_large_network(tmp_path, monkeypatch):
    # Rows then go by the budget alone. One that the clock brought just before the end would leave the last too short.
    monkeypatch.setattr("protocol.process.meters.HEARTBEAT_SECONDS", 0)
    changes = {"stop.updates": 200, "replay.capacity": 900, "algorithm.large_width": 32}
    changes["learner.log_seconds"] = 600
    run = train_tiny(tmp_path, changes, "mpv-connect-four")
    latest, tables = Checkpoint.read(tmp_path / "checkpoints/latest"), run.status()["replay"][0]["tables"]
    small, large = (
        max(
            int(steps)
            for key, steps in latest.state.items()
            if key.startswith(f"{name}/adam") and key.endswith("/step")
        )
        for name in ("small", "large")
    )
    assert small // 4 - 2 <= tables["handed_on"]["inserted"] / 16 <= small // 4
    assert 0 < large <= small // 4 + 12
    assert tables["handed_on"]["capacity"] == 300
    assert run.status()["env_steps"] == tables["positions"]["inserted"]
    assert {"small_value_loss", "large_value_loss"} <= metrics(run, "learner")[-1].keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset", [name for name in preset_names() if name.startswith(("alphazero-", "mpv", "muzero"))]
)
def test_each_preset_passes_its_rehearsal(preset):
    assert list(rehearse(preset, {}))[-1] == "Loaded the checkpoint and played with it"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["backgammon", "oware", "chess", "2048", "catch"])
def test_the_general_preset_takes_other_games(name):
    changes = {"env.id": f"openspiel:{name}", "algorithm.simulations": 2, "algorithm.evaluation_simulations": 2}
    assert "took 4 updates" in "".join(rehearse("alphazero", changes | {"env.max_moves": 10, "learner.batch_size": 8}))


@pytest.mark.slow
def test_the_example_game_passes_check():
    result = command("check", "alphazero", "--env", "take_away:TakeAway", cwd=EXAMPLES)
    assert result.returncode == 0, result.stderr
    assert "TakeAway: 100 random games" in result.stdout


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"env.id": "CartPole-v1"}, "is a Gymnasium environment"),
        ({"env.id": "openspiel:mancala", "algorithm.body": "resnet"}, "needs a board"),
        ({"env.history": 2}, "env.history must be 1"),
        ({"learner.publish_every": 0}, "not read in sweeps"),
        ({"env.id": "boards:Endless", "env.kwargs.falt": 1}, "does not take these env.kwargs"),
    ],
)
def test_what_cannot_work_is_refused_before_a_folder_is_made(tmp_path, changes, cause):
    with pytest.raises(repertory.InputError, match=cause):
        train_tiny(tmp_path / "run", changes)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_dqn_learns_a_board_game_by_self_play(tmp_path, monkeypatch):
    """From five stones, only taking one wins."""
    changes = {"env.id": "take_away:TakeAway", "env.kwargs.stones": 5, "algorithm.n_step": 1, "stop.updates": 400}
    monkeypatch.syspath_prepend(EXAMPLES)
    run = train_small(tmp_path, changes | {"algorithm.target_period": 20, "evaluation.episodes": 0})
    assert repertory.load(run).act(game_of("take_away:TakeAway", stones=5).new_state()) == 0


@pytest.mark.parametrize(("device", "precision"), [("meta", "float32"), ("cpu", "bfloat16")])
def test_a_step_stays_on_its_device_and_gives_float32_losses(device, precision):
    """The meta device holds no data, so a synchronising read raises, and so does a tensor left on the CPU."""
    algorithm = tiny_algorithm({"algorithm.body": "resnet", "learner.precision": precision})
    context = TrainingContext(algorithm.run.learner, torch.device(device))
    fields = algorithm.tables()["positions"].fields
    data = {name: np.ones((4, *field.shape), field.dtype) for name, field in fields.items()}
    batch = context.to_device(Batch(data, {}, np.ones(4), np.arange(4), 4))
    outcome = context.run(algorithm.jobs(algorithm.networks().to(device))["network"], {"positions": batch})
    assert {(loss.device.type, loss.dtype) for loss in outcome.metrics.values()} == {(device, torch.float32)}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_both_networks_search_and_learn_on_a_gpu(tmp_path):
    devices = {"learner.device": "cuda", "actors.device": "cuda", "env.id": "openspiel:connect_four"}
    run = train_tiny(tmp_path, devices | {"stop.updates": 100}, "mpv-connect-four")
    assert np.isfinite(metrics(run, "learner")[-1]["large_value_loss"])
