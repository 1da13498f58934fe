"""Exports a function of one tensor."""

import onnx_ir as ir
import pytest
import runtimes

import onnxpad

torch = runtimes.module("torch")
runtimes.module("onnxscript")

EXPORTERS = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def export(function, x, dynamo=True, f=None, *, dynamic=(), **options):
    if dynamic and dynamo:
        options["dynamic_shapes"] = (dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC),)
    elif dynamic:
        options["dynamic_axes"] = {"x": {axis: f"n{axis}" for axis in dynamic}}
    module = function if isinstance(function, torch.nn.Module) else Calls(function).eval()
    options |= {"dynamo": dynamo, "input_names": ["x"], "verbose": False}
    result = onnxpad.export(module, (x,), f, **options)
    return ir.to_proto(result.model), result.report


def compared(report):
    return report.verification[-1].status
