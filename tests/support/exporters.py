"""Run a test with each of torch's two ONNX exporters."""

import pytest
import torch

EXPORTERS = pytest.mark.parametrize("exporter", ["torchscript", pytest.param("torch.export", marks=pytest.mark.slow)])


def both_exporters(*arguments):
    """Two cases of a test whose last argument is the exporter. The second takes many seconds for each network."""
    return [(*arguments, "torchscript"), pytest.param(*arguments, "torch.export", marks=pytest.mark.slow)]


def use_exporter(exporter, monkeypatch):
    """With `torch.export`, make torch behave as if it had removed the TorchScript exporter and its tracer."""
    if exporter == "torchscript":
        return
    export = torch.onnx.export

    def export_without_torchscript(*arguments, **options):
        if "dynamo" in options:
            raise TypeError("export() got an unexpected keyword argument 'dynamo'")
        return export(*arguments, **options)

    monkeypatch.setattr(torch.onnx, "export", export_without_torchscript)
    monkeypatch.delattr(torch.jit, "_get_trace_graph", raising=False)
