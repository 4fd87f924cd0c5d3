"""A simulator in a process of its own, which refuses a second client and sometimes drops or hangs, and its client."""

import json
import multiprocessing
import random
import select
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

ID = "support.rig:Client"
RESTART_SECONDS = 0.3  # after a drop or a hang, in which it refuses everybody
COUNTED = ("clients", "second_clients", "steps", "drops", "hangs")


class Client(gymnasium.Env[Any, Any]):
    """As a user might write it: with no timeout, and no care for a closed connection."""

    def __init__(self, port: int, task: str) -> None:
        like = gymnasium.make(task)
        self.observation_space, self.action_space = like.observation_space, like.action_space
        with socket.create_connection(("127.0.0.1", port)) as connection:
            self._file = connection.makefile("rw")
        if self._file.readline() != "welcome\n":
            self._file.close()
            raise RuntimeError("the simulator is busy")

    def _ask(self, **request: Any) -> Any:
        print(json.dumps(request), file=self._file, flush=True)
        observation, *rest = json.loads(self._file.readline())
        return np.array(observation, np.float32), *rest, {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._ask(seed=seed)

    def step(self, action: Any) -> Any:
        return self._ask(action=np.asarray(action).tolist())

    def close(self) -> None:
        self._file.close()


@dataclass(frozen=True)
class Rig:
    """`drops` and `hangs` are the chances of each, at every step."""

    task: str
    port: int
    drops: float
    hangs: float
    counters: dict[str, Any]

    @property
    def settings(self) -> dict[str, Any]:
        return {"env.id": ID, "env.kwargs.port": self.port, "env.kwargs.task": self.task}

    @property
    def counts(self) -> dict[str, int]:
        return {name: counter.value for name, counter in self.counters.items()}

    def serve(self, listener: socket.socket) -> None:
        env, chance = gymnasium.make(self.task), random.Random(0)
        back_at = 0.0
        while True:
            with listener.accept()[0] as client, suppress(ConnectionError):
                if time.monotonic() > back_at and self._serve_client(listener, client, env, chance):
                    back_at = time.monotonic() + RESTART_SECONDS

    def _serve_client(self, listener: socket.socket, client: socket.socket, env: Any, chance: random.Random) -> bool:
        """Answer until the connection ends. Returns whether a fault has ended it."""
        self.counters["clients"].value += 1
        client.sendall(b"welcome\n")
        hanging = False
        while True:
            if client not in select.select([client, listener], [], [])[0]:
                self.counters["second_clients"].value += 1
                listener.accept()[0].close()
                continue
            if not (line := client.recv(4096)):
                return hanging
            request = json.loads(line)
            luck = chance.random()
            if "seed" in request:
                observation, *rest = env.reset(seed=request["seed"])[:-1]
            elif luck < self.drops:
                self.counters["drops"].value += 1
                return True
            elif luck < self.drops + self.hangs:
                self.counters["hangs"].value += 1
                hanging = True
                continue
            else:
                self.counters["steps"].value += 1
                observation, *rest = env.step(np.array(request["action"], env.action_space.dtype))[:-1]
            client.sendall(f"{json.dumps([observation.tolist(), *rest], default=float)}\n".encode())


@contextmanager
def running_rig(task: str, drops: float = 0.0, hangs: float = 0.0) -> Iterator[Rig]:
    """Serve the Gymnasium environment `task` on a loopback port, until the block ends."""
    context = multiprocessing.get_context("fork")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        rig = Rig(task, listener.getsockname()[1], drops, hangs, {name: context.RawValue("q") for name in COUNTED})
        process = context.Process(target=rig.serve, args=[listener], daemon=True)
        process.start()
    try:
        yield rig
    finally:
        process.kill()
        process.join()
