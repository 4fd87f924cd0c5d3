import threading

import pytest

from deploy.tensorboard_log import tensorboard_writer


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
