"""Keeps a client, and its writers, to one thread at a time."""

import threading


def in_use() -> RuntimeError:
    return RuntimeError(
        "another thread is using this replay client, which serves one at a time. "
        "Give each thread its own, from repertory.connect"
    )


class Guard:
    """A second thread is refused and not made to wait, since the first may be waiting for it."""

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
        """After a fork, which copies no thread but its caller."""
        self.lock, self.depth = threading.RLock(), 0
