import re
import runpy
import subprocess
import sys

import msgspec
import zmq
from harness import ROOT

from repertory._check import rehearse
from repertory._config import read_settings


def example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def output_of(script, folder):
    return subprocess.run(
        [sys.executable, "-c", script], cwd=folder, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def test_the_settings_page_is_current_and_its_example_is_valid(tmp_path):
    assert runpy.run_path(ROOT / "docs/generate_settings.py")["page"]() == (ROOT / "docs/settings.md").read_text()
    (tmp_path / "run.toml").write_text(example("settings.md", "toml"))
    assert read_settings(tmp_path / "run.toml").learner.learning_rate.at(0.25) == 5e-4


def test_the_example_of_many_tasks_passes_its_rehearsal(tmp_path):
    (tmp_path / "run.toml").write_text(example("scaling.md", "toml"))
    assert list(rehearse(str(tmp_path / "run.toml"), {}))[2].endswith("1 continuous actions")


def test_the_python_example_runs(tmp_path):
    state, score = output_of(example("python.md", "python"), tmp_path).split()[-2:]
    assert state == "finished"
    assert float(score) >= 8


def test_the_replay_example_runs(spawn, tmp_path):
    (tmp_path / "tables.toml").write_text(example("replay.md", "toml"))
    server = spawn("serve", "tables.toml", "--dir", "replay", cwd=tmp_path, stdout=subprocess.PIPE)
    assert server.stdout.readline().startswith(b"Serving steps at tcp://127.0.0.1:")
    assert output_of(example("replay.md", "python"), tmp_path) == "130\n"
    server.terminate()
    assert server.wait(30) == 0


def test_a_client_written_from_the_protocol_page_is_served(serve, tmp_path):
    """It uses none of our code, so it also pins the wire format."""
    serve(order="queue")
    access = msgspec.json.decode((tmp_path / "connection.json").read_bytes())
    with zmq.Context.instance().socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.rcvtimeo = 0, 30_000
        dealer.curve_serverkey, dealer.curve_publickey, dealer.curve_secretkey = (
            access[name].encode() for name in ("server_key", "public_key", "secret_key")
        )
        dealer.connect(access["replay"])

        def call(number, instruction, body, arrays=(), frames=()):
            header = {"version": 1, "id": number, "client": "c", "instruction": instruction, "body": body}
            dealer.send_multipart([msgspec.msgpack.encode(header | {"arrays": arrays}), *frames])
            reply, *data = dealer.recv_multipart()
            reply = msgspec.msgpack.decode(reply)
            assert (reply["id"], reply["instruction"], reply["epoch"]) == (number, "OK", 1)
            return reply["body"], {
                one["name"]: (one, frame) for one, frame in zip(reply.get("arrays", []), data, strict=True)
            }

        arrays = [
            {"name": "row/on", "dtype": "bool", "shape": [1, 65]},
            {"name": "row/n", "dtype": "int16", "shape": [1]},
        ]
        assert call(1, "ADD_EXPERIENCE", {"table": "t"}, arrays, [b"\1" + bytes(63) + b"\1", b"\1\2"])[0] == {
            "credit": {"t": 999}
        }
        body, read = call(2, "SAMPLE", {"table": "t", "count": 1, "windows": {"n": {"offsets": [0, 1]}}})
        assert body == {"size": 1, "env_steps": 1}
        assert read["data/on"] == (arrays[0] | {"name": "data/on", "encoding": "bits"}, b"\x80" + bytes(7) + b"\x80")
        assert (read["data/n"][1], read["mask/n"][1]) == (b"\1\2\1\2", b"\1\0")
        call(3, "ADD_TRAJECTORY_RESULT", {"episodes": [{"return": 2, "length": 3, "statistics": {"depth": 4}}]})
        results = call(4, "STATUS", {})[0]["results"]
        assert (results["mean_return"], results["statistics"]) == (2, {"depth": 4})
