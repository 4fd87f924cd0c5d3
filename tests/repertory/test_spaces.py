"""Whole runs on nested observations, several action heads, masks and normalisation, and on runs without spaces.json."""

import json
import math
import shutil
import time

import gymnasium
import numpy as np
import pytest
import torch
from harness import ROOT
from spaces_lab import Camera, Cue, Mixed
from torch import nn

import repertory
from deploy.placement import Placement
from repertory._api.loading import open_checkpoint
from repertory._api.run import Run
from repertory._commands.export import export
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings
from repertory._launch.prepare import check_runnable, prepare_new
from repertory._launch.resume import prepare_resume
from repertory.networks.inference import onnxruntime

STORED = ROOT / "tests/fixtures_spaces"
CAMERA = {"env.id": "spaces_lab:SpacesCamera-v0"}
NORMALIZED = {"algorithm.normalize_observations": True, "algorithm.normalize_rewards": True}


def train(preset, out, updates, changes):
    stop = {"updates": updates, "minutes": 0, "steps": 0, "score": math.inf}
    settings = {"stop": stop, "evaluation.episodes": 0, "actors.environments": 16} | changes
    prepare_new(preset, settings, out, time.monotonic()).supervise(Placement(serial=True))
    return out


def exported(run):
    list(export(run, "latest", run / "policy.onnx", None))
    return onnxruntime.InferenceSession(run / "policy.onnx")


def play_camera(run, episodes):
    """The agent's mean return. Its ONNX export must choose the same actions."""
    agent, session, env = repertory.load(run, simulations=0), exported(run), Camera()
    total = 0
    for seed in range(episodes):
        seen, _ = env.reset(seed=seed)
        for _ in range(5):
            action = agent.act(seen, env.action_masks())
            vector = np.append(seen["gauge"], np.eye(3)[seen["gear"]]).astype(np.float32)
            inputs = {"observation": vector, "observation/camera": seen["camera"], "legal": env.action_masks()}
            (from_onnx,) = session.run(["action"], {name: value[None] for name, value in inputs.items()})
            assert from_onnx[0].tolist() == action.tolist()
            seen, reward, *_ = env.step(action)
            total += reward
    return total / episodes


@pytest.mark.slow
def test_a_picture_a_huge_gauge_and_masked_heads_are_learned_and_exported(tmp_path):
    changes = CAMERA | NORMALIZED | {"algorithm.gamma": 0.5, "algorithm.reward_scale": 1, "learner.learning_rate": 1e-3}
    assert play_camera(train("impala-cartpole", tmp_path, 150, changes), episodes=40) >= 0.95 * 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("dqn-cartpole", {"algorithm.prioritized": True}),
        ("muzero-cartpole", {"algorithm.reanalyse": 0.5, "algorithm.consistency_weight": 1}),
    ],
)
def test_joined_heads_play_only_legal_actions(tmp_path, preset, changes):
    small = {"replay.min_size": 50, "algorithm.chunk_length": 10, "learner.batch_size": 16}
    run = train(preset, tmp_path, 10, CAMERA | NORMALIZED | small | changes)
    assert Run(run).status()["mean_return"] >= 0
    assert play_camera(run, episodes=2) >= 0


def test_mixed_actions_load_and_export_without_the_environment(tmp_path, monkeypatch):
    run = train("impala-cartpole", tmp_path, 2, {"env.id": "spaces_lab:SpacesMixed-v0", "algorithm.hidden": [8]})
    monkeypatch.delitem(gymnasium.registry, "SpacesMixed-v0")
    action = repertory.load(run).act([1, 0])
    assert Mixed.action_space.contains(action)
    names = ["action/aim", "action/keys", "action/pair/0"]
    outputs = exported(run).run(names, {"observation": np.array([[1, 0]], np.float32)})
    for output, part in zip(outputs, (action["aim"], action["keys"], action["pair"][0]), strict=True):
        np.testing.assert_allclose(output[0], part, rtol=1e-5)


def test_dqn_refuses_actions_that_mix_choices_with_a_box():
    with pytest.raises(repertory.InputError, match="mix choices with a Box"):
        build_experiment(read_settings("dqn-cartpole", {"env.id": "spaces_lab:SpacesMixed-v0"}))


class Plain(nn.Flatten):
    def __init__(self, shape):
        super().__init__()


class ByName(nn.Module):
    def __init__(self, shapes):
        super().__init__()

    def forward(self, parts):
        return torch.cat([parts["observation"].flatten(1), parts["observation/camera"].mean((1, 2, 3))], 1)


@pytest.mark.parametrize(
    ("changes", "size", "features"),
    [
        ({}, 4, 2 * 256),
        ({"algorithm.body": f"{__name__}:ByName"}, 4, 4 + 3),
        ({"algorithm.body": f"{__name__}:Plain", "env.wrappers": ["FlattenObservation"]}, 196, 196),
        ({"actors.serve_act": True}, 4, 2 * 256),
    ],
)
def test_a_picture_in_a_dict_stays_a_picture_unless_a_wrapper_flattens_it(changes, size, features):
    experiment = build_experiment(read_settings("dqn-cartpole", CAMERA | changes | {"algorithm.hidden": []}))
    assert experiment.tasks[0].frame.shape == (size,)
    assert experiment.networks()["q"].body.features == features


def test_a_body_for_one_tensor_is_told_of_the_observations_parts():
    experiment = build_experiment(read_settings("dqn-cartpole", CAMERA | {"algorithm.body": f"{__name__}:Plain"}))
    with pytest.raises(repertory.InputError, match=r"several parts.*'observation/camera': \(1, 8, 8, 3\)"):
        experiment.networks()


class Dials(Cue):
    observation_space = gymnasium.spaces.Dict(gear=gymnasium.spaces.Discrete(3), gauge=gymnasium.spaces.Box(0, 1, (1,)))
    action_space = gymnasium.spaces.Discrete(2)

    def observe(self):
        return {"gear": int(self.cue), "gauge": np.zeros(1, np.float32)}

    def pay(self, action):
        return float(action == self.cue)


@pytest.fixture
def own_algorithm(monkeypatch):
    """The example's config. Its job and its policy read the column `observation` directly."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    return str(ROOT / "examples/own_algorithm.toml")


@pytest.mark.parametrize(("env", "size"), [("FrozenLake-v1", 16), (f"{__name__}:Dials", 4)])
def test_a_users_algorithm_reads_a_discrete_as_its_one_hot(tmp_path, own_algorithm, env, size):
    run = train(own_algorithm, tmp_path, 2, {"env.id": env, "replay.min_size": 16, "learner.batch_size": 4})
    assert Run(run).status()["updates"] == 2
    assert open_checkpoint(run, "latest")[0].tables()["steps"].fields["observation"].shape == (size,)


def test_an_algorithm_that_would_not_see_a_picture_is_refused(tmp_path, own_algorithm):
    with pytest.raises(repertory.InputError, match="does not read observation/camera"):
        check_runnable(build_experiment(read_settings(own_algorithm, CAMERA)), tmp_path)


def test_the_launch_says_what_it_understood(tmp_path):
    lines = "\n".join(check_runnable(build_experiment(read_settings("impala-cartpole", CAMERA)), tmp_path))
    assert "observation/camera (Box of uint8 [8, 8, 3]): an image of [8, 8, 3], into convolutions" in lines
    assert "action chooses among 4, 2" in lines
    assert "Action masks: action_masks()" in lines
    assert "The run ends at stop." in lines


@pytest.mark.parametrize("name", ["Flattened", "InObservation", "Floor"])
def test_a_run_without_a_record_of_its_spaces_acts_as_it_did_and_resumes(tmp_path, name):
    run = shutil.copytree(STORED / name, tmp_path / "run")
    env = gymnasium.make(f"spaces_lab:Spaces{name}-v0")
    agent = repertory.load(run)
    actions = [np.asarray(agent.act(env.reset(seed=seed)[0])).tolist() for seed in range(12)]
    assert actions == json.loads((STORED / "actions.json").read_text())[name]

    before = Run(run).status()
    prepare_resume(run, {"stop.updates": 90}, None, time.monotonic()).supervise(Placement(serial=True))
    after = Run(run).status()
    assert after["updates"] == 90
    assert after["env_steps"] > before["env_steps"]
    (task,) = open_checkpoint(run, "latest")[0].tasks
    assert (run / "spaces.json").exists()
    assert task.spaces.reading.literal_bounds
    assert not (task.masked or task.parts or task.indexed)
