"""A training run whose replay has shards."""

import pytest
from harness import train_small

import repertory
from repertory._api.run import Run
from repertory._commands.fit import fit


def inserted(run):
    return [shard["tables"]["steps"]["inserted"] for shard in run.status()["replay"]]


def test_a_run_fills_every_shard_resumes_with_more_but_not_fewer_and_can_be_fitted(tmp_path):
    run = train_small(tmp_path / "run", {"replay.shards": 2, "algorithm.prioritized": True})
    before = inserted(run)
    assert len(before) == 2 and min(before) > 0
    with pytest.raises(repertory.InputError, match="divided among 2 shards"):
        repertory.resume(run, settings={"replay.shards": 1, "stop.updates": 200}, serial=True)
    repertory.resume(run, settings={"replay.shards": 3, "stop.updates": 200}, serial=True)
    after = inserted(run)
    assert all(new > old for new, old in zip(after, [*before, 0], strict=True))

    fit(run.path, 1, tmp_path / "fit", {})
    assert inserted(Run(tmp_path / "fit")) == [sum(after)]
