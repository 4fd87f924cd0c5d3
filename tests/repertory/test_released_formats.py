"""What a release stored must open, whole, in every later one. Never regenerate a fixture: add another."""

import json
import shutil
import time

import numpy as np
import pyspiel
import pytest
from agent_outputs import agent_outputs
from harness import ROOT, metrics

import repertory
from deploy.placement import Placement
from protocol.formats.checkpoint import Checkpoint
from repertory._api.run import Run
from repertory._launch.resume import prepare_resume

# For each stored run: an observation that its agent takes, and the names of its jobs.
FIXTURES = {
    "dqn-format-1": ([0, 0, 0, 0], ["q"]),
    "mpv-format-1": (pyspiel.load_game("connect_four").new_initial_state(), ["small", "large"]),
    "alphazero-format-1": (pyspiel.load_game("mancala").new_initial_state(), ["network"]),
    "muzero-format-1": ([0, 0, 0, 0], ["model"]),
    "impala-format-1": ([0, 0, 0, 0], ["network"]),
    "r2d2-format-1": ([0, 0, 0, 0], ["q"]),
    "ppo-format-1": ([0, 0, 0, 0], ["network"]),
    "sac-format-1": ([0, 0, 0], ["sac"]),
    "bc-format-1": ([0, 0, 0, 0], ["network"]),
    "self-play-format-1": (
        pyspiel.load_game("kuhn_poker").new_initial_state().child(0).child(1),
        ["policies/shared"],
    ),
    "magic-format-1": ({"context": np.zeros(4), "state": np.zeros((4, 2))}, ["magic"]),
    "othello-format-1": (pyspiel.load_game("othello").new_initial_state(), ["network"]),
    "othello-openspiel-planes-format-1": (pyspiel.load_game("othello").new_initial_state(), ["network"]),
    "go-format-1": (pyspiel.load_game("go(board_size=5,komi=7.5)").new_initial_state(), ["network"]),
    "several-tasks-format-1": ([0, 0, 0, 0], ["q"]),
    "own-body-format-1": ({"picture": np.zeros((3, 3, 1), np.uint8), "speed": np.zeros(2), "note": ()}, ["q"]),
    "muzero-normalized-format-1": ([0, 0, 0, 0], ["model"]),
}
TASKS = dict.fromkeys(("impala-format-1", "several-tasks-format-1"), "CartPole-v1")
ON_POLICY = ("ppo-format-1", "self-play-format-1")  # they learn only from new steps, so they resume with an actor
SEARCHING = ("alphazero", "mpv", "muzero", "othello", "go")  # slow: their searches and networks are compiled first
each_fixture = pytest.mark.parametrize(
    "fixture",
    [
        pytest.param(path, id=path.name, marks=pytest.mark.slow if path.name.startswith(SEARCHING) else ())
        for path in sorted((ROOT / "tests/fixtures").iterdir())
    ],
)


@each_fixture
def test_a_stored_agent_gives_the_actions_and_values_that_its_release_gave(fixture):
    recorded = json.loads((ROOT / f"tests/recorded/{fixture.name}.json").read_text())
    outputs = agent_outputs(fixture)
    for name, values in recorded.items():
        assert outputs[name] == pytest.approx(values, rel=1e-4, abs=2e-5), name


@each_fixture
def test_a_stored_run_loads_and_resumes(fixture, tmp_path):
    run = shutil.copytree(fixture, tmp_path / "run")
    observation, jobs = FIXTURES[fixture.name]
    before = Run(run).status()
    logged = metrics(run, "learner")
    for checkpoint in ("latest", "best", 0):
        legal = observation.legal_actions() if isinstance(observation, pyspiel.State) else (0, 1)
        action = repertory.load(run, checkpoint, task=TASKS.get(fixture.name)).act(observation)
        if np.ndim(action) == 1:
            assert abs(action) <= 2
        elif np.ndim(action):
            assert np.linalg.norm(action, axis=1) == pytest.approx(1)
        else:
            assert action in legal

    changes = {"stop.updates": before["updates"] + 2, "replay.samples_per_insert": 0}
    plays_on = fixture.name in ON_POLICY
    changes["actors.count"] = int(plays_on)
    prepare_resume(run, changes, None, time.time()).supervise(Placement(serial=True))
    after = Run(run).status()
    state = Checkpoint.read(run / "checkpoints/latest").state
    optimizers = [f"{job}/critic-adam" if job in ("magic", "sac") else f"{job}/adam" for job in jobs]
    assert sum(state[f"{optimizer}/0/step"] for optimizer in optimizers) == after["updates"] >= before["updates"] + 2
    for name, table in before["replay"][0]["tables"].items():
        now = after["replay"][0]["tables"][name]
        assert now["fields"] == table["fields"]
        if plays_on:
            assert now["inserted"] > table["inserted"]
            continue
        assert now["inserted"] == table["inserted"]
        if name.startswith("unrolls"):  # a queue, which the new updates have read from
            assert now["size"] + now["sampled"] == table["size"] + table["sampled"]
        else:
            assert (now["size"], now["bytes"]) == (table["size"], table["bytes"])
    assert metrics(run, "learner")[: len(logged)] == logged
