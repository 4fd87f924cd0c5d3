"""Real shards for tests: in this process, or as `repertory serve --shards`."""

import subprocess
from contextlib import contextmanager

import numpy as np
import tomli_w
from harness import COMMAND

from deploy.shards import open_server, prepare_replay
from protocol.messages import AddExperience, Sample, ServerStatus, Status, Updated, UpdateExperience
from protocol.tables import Chunks
from protocol.transport.access import LOOPBACK
from protocol.transport.channel import Channel
from protocol.transport.client import read_batch
from protocol.transport.link import DirectLink
from protocol.transport.routing import direct_link


class Shards:
    """The table `t` in `count` shards of this process. With a count of 1 it is an ordinary server."""

    def __init__(self, folder, spec, count, **options):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.specs = {"t": spec}
        self.access = prepare_replay(folder, self.specs, count, LOOPBACK, **options)
        self.servers = [self.open(shard) for shard in range(count)]
        self.channel = self.connect()

    def open(self, shard):
        shard = shard if self.access.shards else None
        return open_server(self.specs, self.folder, "tcp://127.0.0.1:*", 0, shard=shard)

    def connect(self):
        return Channel(direct_link(self.access, [server.handle for server in self.servers]), patience=1)

    def connect_to(self, shard):
        """A client that knows one address only, as those of the first release do."""
        return Channel(DirectLink(self.servers[shard].handle), patience=1)

    def step(self):
        for server in self.servers:
            server.step(0.0)

    def add(self, numbers, priority=None, channel=None, **rows):
        priority = None if priority is None else np.broadcast_to(np.float32(priority), len(numbers))
        chunks = Chunks({"n": np.asarray(numbers), **rows}, priority=priority)
        return (channel or self.channel).call(AddExperience("t"), chunks.arrays())

    def sample(self, count, **options):
        return read_batch(self.channel.call(Sample("t", count, 0, **options)))

    def update(self, ids, **arrays):
        return self.channel.call(UpdateExperience("t"), {"ids": np.asarray(ids), **arrays}).body(Updated).ignored

    def status(self):
        return self.channel.call(Status()).body(ServerStatus)

    def close(self):
        while self.servers:
            self.servers.pop().close()


@contextmanager
def serving(folder, shards, **tables):
    """Run `repertory serve --shards`, and yield its connection.json."""
    path = folder / "tables.toml"
    path.write_text(tomli_w.dumps({"tables": tables}))
    command = [*COMMAND, "serve", path, "--dir", folder, "--shards", str(shards)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert any(line.startswith(b"Serving") for line in server.stdout)
            yield folder / "connection.json"
        finally:
            server.terminate()
    assert server.returncode == 0
