"""NaN and infinity never reach replay."""

from contextlib import closing

import numpy as np
import pytest
from boards import train_tiny
from harness import small_algorithm, train_small, turns

from actors.actor import Actor
from actors.environments.vector import Environments
from deploy.shards import open_run_shard, prepare_replay
from protocol.errors import InputError
from protocol.formats.run_folder import RunFolder
from protocol.settings import EnvSettings
from protocol.tables import Chunks
from protocol.transport.channel import Channel
from protocol.transport.client import ReplayClient
from protocol.transport.link import DirectLink

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered", "ignore:.*WARN")


@pytest.mark.parametrize(
    ("part", "value", "named"),
    [
        ("observation", np.nan, "an observation of nan at index 1"),
        ("observation", 1e39, "an observation of inf at index 1"),
        ("reset", -np.inf, "an observation of -inf at index 1"),
        ("reward", 1e39, r"a reward of 1e\+39"),
        ("reward", np.nan, "a reward of nan"),
    ],
)
def test_a_value_that_is_no_finite_float32_is_named_and_never_stored(stage, part, value, named):
    staged = stage({"env.id": "faulty:Glitch-v0", "env.kwargs": {"part": part, "value": value}})
    staged.publish(staged.algorithm.networks())
    actor = Actor(staged.experiment, staged.role_context())
    with pytest.raises(ValueError, match=f"'faulty:Glitch-v0' gave {named}") as raised:
        turns(100, actor)
    assert not isinstance(raised.value, InputError), "which would end a run on Ray, in place of restarting the actor"
    actor.close()
    assert all(np.isfinite(column).all() for column in staged.sample(2000).data.values())


def test_an_info_value_that_overflows_float32_is_named():
    settings = EnvSettings(id="faulty:Glitch-v0", kwargs={"part": "info", "value": 1e39, "at": 1})
    environments = Environments(settings, 1, info_keys=["value"])
    environments.reset(np.random.SeedSequence(0))
    with pytest.raises(ValueError, match=r"info\['value'\] of 1e\+39"):
        environments.step(np.zeros(1, np.int64))


def test_an_environment_that_gives_nan_at_once_is_refused_at_launch(tmp_path):
    with pytest.raises(InputError, match="an observation of nan"):
        train_small(tmp_path, {"env.id": "faulty:Glitch-v0", "env.kwargs": {"part": "reset", "value": np.nan, "at": 0}})


def test_a_board_games_nan_is_never_stored(tmp_path):
    with pytest.raises(InputError, match=r"Foggy, after the moves \[\d\]: the observation is not finite"):
        train_tiny(tmp_path, {"env.id": "faulty:Foggy", "algorithm.name": "muzero"})
    assert not list(tmp_path.glob("replay/tables/*/*.segment"))


def test_a_runs_server_refuses_an_outside_actors_nan(tmp_path):
    algorithm = small_algorithm()
    rows = {name: np.zeros((2, *field.shape), field.dtype) for name, field in algorithm.task.row_fields().items()}
    rows["reward"][1] = np.inf
    access = prepare_replay(tmp_path, algorithm.tables(), 1, "127.0.0.1")
    with closing(open_run_shard(algorithm.tables(), RunFolder(tmp_path), access, 0, 0)) as server:
        client = ReplayClient(Channel(DirectLink(server.handle)))
        client.add("steps", Chunks(rows, per_chunk={"weights_version": np.zeros(1, np.int64)}))
        with pytest.raises(InputError, match="'reward' holds inf"):
            client.flush()
        assert server.tables()["steps"].inserted == 0
