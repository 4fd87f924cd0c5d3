import threading

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from deploy.tensorboard_log import Scalars, tensorboard_writer


def test_a_full_disk_reaches_the_caller_and_only_other_threads_print_tracebacks(tmp_path, monkeypatch):
    printed = []
    monkeypatch.setattr(threading, "excepthook", lambda failure: printed.append(failure.exc_type))
    with pytest.raises(OSError, match="No space left"), tensorboard_writer(tmp_path) as writer:
        other = threading.Thread(target=(tmp_path / "missing").read_bytes)
        other.start()
        other.join()
        (events,) = tmp_path.iterdir()
        events.unlink()
        events.symlink_to("/dev/full")
        writer.add_scalar("learner/loss", 1.0, 1)
        writer.flush()
    assert printed == [FileNotFoundError]


def test_a_match_is_at_the_environment_steps_of_its_evaluation(tmp_path):
    with tensorboard_writer(tmp_path) as writer:
        scalars = Scalars(writer, origin=0)
        for step in (1, 2):
            scalars.add({"kind": "match", "step": step, "seconds": step, "wins": step})
            scalars.add({"kind": "learner", "step": step, "seconds": step, "env_steps": 100 * step + 50})
            scalars.add({"kind": "evaluation", "step": step, "seconds": step, "env_steps": 100 * step})
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("by_env_steps/match/wins")
    assert [(event.step, event.value) for event in events] == [(100, 1), (200, 2)]
