"""Runs with random weights, their exported files, and a server of their actions."""

import threading
from contextlib import closing, contextmanager

import onnx
import torch
from harness import Stage

import repertory
from actors.inference_server import InferenceServer
from protocol.formats.checkpoint import Checkpoint, Counters
from protocol.formats.run_folder import RunFolder
from protocol.messages import WeightsInfo
from protocol.transport.access import Keys, free_address
from repertory._launch.build import build_experiment, record_spaces
from repertory._launch.config import read_settings
from repertory._launch.trust import record_launched
from repertory.networks.inference import onnxruntime  # imported there with its telemetry off


def store_run(folder, preset, changes=None):
    """Write a run folder with random weights, which unlike freshly initialised ones favour no single action."""
    experiment = build_experiment(read_settings(preset, changes))
    run = RunFolder(folder)
    torch.manual_seed(0)
    networks = experiment.networks()
    for parameter in networks.parameters():
        scale = 2 / parameter[0].numel() ** 0.5 if parameter.ndim > 1 else 0.1
        parameter.data = torch.randn_like(parameter) * scale
    record_spaces(run, experiment)
    run.write_config(experiment.run)
    record_launched(experiment.run)
    run.checkpoints.mkdir()
    Checkpoint(Counters(WeightsInfo()), networks.state_dict()).write(run.checkpoint("latest"))
    return experiment, networks.eval()


def session(path):
    """Check an ONNX file, and return it as a function from named inputs to named outputs."""
    model = onnx.load(path)
    onnx.checker.check_model(model)
    for value in (*model.graph.input, *model.graph.output):
        assert value.doc_string and value.type.tensor_type.shape.dim[0].dim_param == "batch"
    loaded = onnxruntime.InferenceSession(path)
    names = [output.name for output in loaded.get_outputs()]
    return lambda **inputs: dict(zip(names, loaded.run(None, inputs), strict=True))


@contextmanager
def serving(path, experiment, networks):
    """A client of an inference server that has these weights."""
    stage, address, stopping = Stage(path, experiment), free_address(path, "act"), threading.Event()
    Keys.of(path).grant(path, stage.server.address, act=address)
    stage.publish(networks)

    def serve():
        while not stopping.is_set():
            stage.server.step(0.001)
            service.step(0.001)

    with closing(stage.server), closing(InferenceServer(experiment, stage.role_context(), address)) as service:
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            with repertory.connect(path / "connection.json") as client:
                yield client
        finally:
            stopping.set()
            thread.join()
