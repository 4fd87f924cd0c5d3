"""A real S3 server, SeaweedFS, that listens at one address of this machine and reports to nobody."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
from harness import wait_for

KEY = "tester"
SECRET = "only-for-this-server"
BUCKET = "runs"


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def s3_server(folder):
    """Yield the server's process, and the variables with which a client finds it and nothing else."""
    if not shutil.which("weed"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("seaweedfs is not installed")
    login = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "logins.json").write_text(json.dumps({"identities": [login]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    arguments = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    arguments += [f"-{name}={port}" for name, port in ports.items()]
    arguments += [f"-dir={folder}", "-s3.config=logins.json", "-s3.port.iceberg=0", "-master.peers=none"]
    arguments += ["-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0"]
    arguments += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with (folder / "log").open("wb") as log, subprocess.Popen(arguments, cwd=folder, stdout=log, stderr=log) as server:
        try:
            wait_for(lambda: server.poll() is not None or _listens(ports["s3.port"]))
            assert server.poll() is None, (folder / "log").read_text()
            with pytest.MonkeyPatch.context() as patch:
                for name, value in variables.items():
                    patch.setenv(name, value)
                from s3fs import S3FileSystem

                S3FileSystem(skip_instance_cache=True).mkdir(BUCKET)
            yield server, variables
        finally:
            server.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
