"""Keeps a replay client, and its writers, to one thread at a time."""

import threading


def in_use() -> RuntimeError:
    """The error for a second thread."""
    return RuntimeError(
        "another thread is using this replay client, which serves one at a time. "
        "Give each thread its own, from repertory.connect"
    )


class Guard:
    """A reentrant lock that refuses a second thread. Waiting could deadlock, as the first may be waiting for it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.depth = 0  # how many calls are under way

    def __enter__(self) -> None:
        if not self.lock.acquire(False):
            raise in_use()
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
        self.lock.release()

    def reset(self) -> None:
        """Unlock in a forked child, where the thread that held the lock does not exist."""
        self.lock = threading.RLock()
        self.depth = 0
