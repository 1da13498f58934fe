"""Exports to a temporary folder, fixes that file, and compares the result with the module."""

from __future__ import annotations

import importlib.util
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import onnx
import onnx_ir as ir
import torch

from onnxpad._api.fix import run_fix
from onnxpad._api.request import Targets, parse_opset, request
from onnxpad._api.result import Result
from onnxpad._files.save import check_destination
from onnxpad._report import MissingExtra, OnnxPadError
from onnxpad.torch._any_rank import any_rank
from onnxpad.torch._compare import compare
from onnxpad.torch._subject import Subject

# What each exporter writes without converting. Below 11, Pad cannot take computed amounts.
_DYNAMO_OPSETS = (18, 23)
_TORCHSCRIPT_OPSETS = (11, 20)


def export_and_fix(
    module: Any,
    args: Any,
    f: str | os.PathLike[str] | IO[bytes] | None,
    target: Targets,
    opset: int,
    options: dict[str, Any],
) -> Result:
    wanted = parse_opset(opset)
    if not isinstance(wanted, int):
        raise OnnxPadError(f"opset_version must be a number, not '{wanted}'.")
    output = Path(f) if isinstance(f, str | os.PathLike) else None
    if output is not None:
        check_destination(output)
    subject = Subject(module, args, options)
    if subject.dynamo and importlib.util.find_spec("onnxscript") is None:
        raise MissingExtra("This needs onnxscript. Install onnxpad with its `torch` extra.")
    # Beside the output, since the system's temporary folder may be too small for the weights.
    beside = output and output.absolute().parent
    with tempfile.TemporaryDirectory(prefix=".onnxpad-", dir=beside) as folder, any_rank():
        raw = Path(folder, "model.onnx")
        program = _export(subject, raw, wanted, options)
        result = run_fix(raw, output or raw, request(target, opset=wanted), lambda _: None)
        verification, found = compare(subject, program, output or raw, Path(folder))
        report = replace(
            result.report,
            findings=(*found, *result.report.findings),
            verification=(*result.report.verification, verification),
            output=os.fspath(output) if output else None,
        )
        if output is not None:
            return Result(report, lambda: result.model)
        whole = onnx.load(raw)
    if f is not None:
        onnx.save(whole, f)
    return Result(report, lambda: ir.from_proto(whole))


def _export(subject: Subject, path: Path, opset: int, options: dict[str, Any]) -> Any:
    """Returns the ExportedProgram, if the exporter made one."""
    lowest, highest = _DYNAMO_OPSETS if subject.dynamo else _TORCHSCRIPT_OPSETS
    settings = {**options, "dynamo": subject.dynamo}
    settings["opset_version"] = min(max(opset, lowest), highest)
    program = torch.onnx.export(subject.module, subject.given_args, os.fspath(path), **settings)
    return program and program.exported_program
