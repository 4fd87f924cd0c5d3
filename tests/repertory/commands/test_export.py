"""`repertory export`, with either of torch's ONNX exporters."""

import gymnasium
import numpy as np
import onnx
import pyspiel
import pytest
import torch
from exported import session, store_run
from exporters import both_exporters, use_exporter
from harness import command

import repertory
from actors.environments.registry import find_source
from protocol.errors import InputError
from repertory._commands.export import export

RAINBOW = {"algorithm": {"noisy": True, "categorical": True, "muon": 0, "frame_differences": 2}, "env.history": 2}


@pytest.mark.parametrize(
    ("preset", "changes", "task", "exporter"),
    [
        *both_exporters("rainbow-minatar", RAINBOW, None),
        ("dqn-cartpole", {"env.id": "Taxi-v4"}, None, "torchscript"),
        *both_exporters("impala-cartpole", {"algorithm.lstm": 8}, None),
        ("impala-cartpole", {"env.id": ["CartPole-v1", "Pendulum-v1"]}, "Pendulum-v1", "torchscript"),
        ("muzero-cartpole", {}, None, "torchscript"),
        *both_exporters("magic-light-dark", {"env.kwargs.expansions": 2}, None),
    ],
)
def test_onnxruntime_gives_the_actions_of_load(preset, changes, task, exporter, tmp_path, monkeypatch):
    use_exporter(exporter, monkeypatch)
    experiment, _ = store_run(tmp_path, preset, changes)
    list(export(tmp_path, "latest", tmp_path / "policy.onnx", task))
    policy = session(tmp_path / "policy.onnx")
    agent = repertory.load(tmp_path, simulations=0, task=task)
    env = find_source(task or experiment.tasks[0].name).make()
    env.action_space.seed(0)
    state = {"state": np.zeros((1, 16), np.float32)} if "algorithm.lstm" in changes else {}
    frames, calls, actions = [], [], []
    for step in range(12):
        if step % 4 == 0:
            observation, info = env.reset(seed=step)
        else:
            observation, *_, info = env.step(env.action_space.sample())
        frames.append(observation if "minatar" in preset else flat(env.observation_space, observation))
        inputs = {"observation": np.stack([frames[0], *frames][-2:]) if "minatar" in preset else frames[-1]}
        if "action_mask" in info:
            inputs["legal"] = info["action_mask"] != 0
        calls.append({name: array[None] for name, array in inputs.items()} | state)
        outputs = policy(**calls[-1])
        if state:
            state = {"state": outputs["next_state"]}
        actions.append(agent.act(observation, info.get("action_mask")))
        assert outputs["action"][0] == pytest.approx(actions[-1], abs=1e-4)
    together = policy(**{name: np.concatenate([call[name] for call in calls]) for name in calls[0]})
    assert together["action"] == pytest.approx(np.array(actions), abs=1e-4)


def flat(space, observation):
    return gymnasium.spaces.flatten(space, observation).astype(np.float32)


@pytest.mark.parametrize(
    ("preset", "changes", "exporter"),
    [
        *both_exporters("alphazero-connect-four", {}),
        ("mpv-connect-four", {"algorithm.large_prior_weight": 0.5}, "torchscript"),
        ("muzero-connect-four", {}, "torchscript"),
    ],
)
def test_a_board_games_policy_gives_the_moves_of_the_bare_network(preset, changes, exporter, tmp_path, monkeypatch):
    use_exporter(exporter, monkeypatch)
    store_run(tmp_path, preset, changes)
    list(export(tmp_path, "latest", tmp_path / "policy.onnx", None))
    policy = session(tmp_path / "policy.onnx")
    agent = repertory.load(tmp_path, simulations=0)
    state = pyspiel.load_game("connect_four").new_initial_state()
    moves = []
    while not state.is_terminal():
        moves.append(agent.act(state))
        assert policy(**agent.inputs(state))["action"].tolist() == moves[-1:]
        state.apply_action(moves[-1])
    assert len(set(moves)) > 1


@pytest.mark.parametrize(("body", "exporter"), [*both_exporters("mlp"), ("resnet", "torchscript")])
def test_muzeros_three_functions_chain_as_its_model_does(body, exporter, tmp_path, monkeypatch):
    use_exporter(exporter, monkeypatch)
    _, networks = store_run(tmp_path, "muzero-tic-tac-toe", {"algorithm.body": body})
    list(export(tmp_path, "latest", tmp_path / "m.onnx", None))
    represent, move, predict = (
        session(tmp_path / f"m.{name}.onnx") for name in ("representation", "dynamics", "prediction")
    )
    frames = np.random.default_rng(0).random((5, 3, 3, 8)) < 0.3
    moves = np.arange(5)
    moved = move(**represent(observation=frames), move=moves)
    found = [moved["next_state"], *predict(state=moved["next_state"]).values(), moved["reward"], moved["sign"]]
    with torch.no_grad():
        model = networks["model"]
        expected = model.recurrent(model.initial(torch.from_numpy(frames)[:, None])[0], torch.from_numpy(moves))
    for ours, theirs in zip(found, expected, strict=True):
        assert ours == pytest.approx(theirs.numpy(), abs=1e-3)


@pytest.mark.slow
def test_both_exporters_write_the_same_names_dtypes_and_shapes(tmp_path, monkeypatch, capfd):
    store_run(tmp_path, "impala-cartpole", {"env.id": "Taxi-v4", "algorithm.lstm": 8})
    expected = list(export(tmp_path, "latest", tmp_path / "policy.onnx", None))
    use_exporter("torch.export", monkeypatch)
    assert list(export(tmp_path, "latest", tmp_path / "policy.onnx", None)) == expected
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_the_command_describes_the_file_and_shifts_actions_as_the_environment_numbers_them(tmp_path):
    store_run(tmp_path, "dqn-cartpole", {"env.id": "games:Counting-v0", "env.kwargs.start": -1})
    result = command("export", tmp_path, "--out", tmp_path / "q.onnx")
    assert "out action int64[batch]: What `repertory.load` would play" in result.stdout and not result.stderr
    size = onnx.load(tmp_path / "q.onnx").graph.input[0].type.tensor_type.shape.dim[1].dim_value
    outputs = session(tmp_path / "q.onnx")(observation=np.ones((3, size), np.float32))
    assert (outputs["action"] == outputs["values"].argmax(1) - 1).all()
    with pytest.raises(InputError, match=r"ends in \.onnx"):
        list(export(tmp_path, "latest", tmp_path / "config.toml", None))
