"""File locks, and the children of a process that holds one."""

import multiprocessing
import os

from protocol.formats import files


def forked(check):
    """Start a child that lives until it is killed. Returns it, and what `check` gave there."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: (theirs.send(check()), theirs.recv()))
    child.start()
    return child, ours.recv()


def test_a_forked_child_neither_keeps_nor_releases_its_parents_lock(tmp_path):
    lock = files.lock(tmp_path / "lock", "a test")
    child, _ = forked(lambda: None)
    try:
        assert files.is_locked(tmp_path / "lock")
        os.close(lock)
        assert not files.is_locked(tmp_path / "lock")
    finally:
        child.kill()


def test_a_forked_child_keeps_a_file_that_has_the_number_of_a_released_lock(tmp_path):
    (tmp_path / "data").write_text("mine")
    with (tmp_path / "data").open() as data:
        number = files.lock(tmp_path / "lock", "a test")
        os.dup2(data.fileno(), number)
    child, read = forked(lambda: os.read(number, 4))
    child.kill()
    os.close(number)
    assert read == b"mine"
