"""`export`. It is apart from `onnxpad.torch` so that it can be named without torch installed."""

from __future__ import annotations

import os
import warnings
from typing import IO, Any

from onnxpad import _progress
from onnxpad._api.request import DimRanges, Targets, request
from onnxpad._api.result import Result
from onnxpad._report import OnnxPadError
from onnxpad._runtime.runner import RunnerLike
from onnxpad._targets import DEFAULT

_OWN = ("frozen-padding", "export-differs", "external-data")


def export(
    module: Any,
    args: Any = (),
    f: str | os.PathLike[str] | IO[bytes] | None = None,
    *,
    target: Targets = DEFAULT,
    opset_version: int | None = 19,
    any_size: bool = False,
    custom_op: bool = False,
    verify: bool = True,
    dims: DimRanges | None = None,
    runner: RunnerLike | None = None,
    **torch_options: Any,
) -> Result:
    """`torch.onnx.export` with the padding thawed, followed by `fix` and a comparison with torch.

    Args:
        module: A module, a TorchScript module or an ExportedProgram. It is left as it was.
        args: Example inputs. An ExportedProgram has its own.
        f: Where to write the model. With None, it is only in the result.
        opset_version: The opset of the file.
        torch_options: Passed to `torch.onnx.export`, such as `dynamo` and `dynamic_shapes`.

    The other arguments are those of `fix`. A range declared by `Dim(min=, max=)` counts as `dims`.

    Raises:
        OnnxPadError: An argument cannot be used, torch fails, or the opset cannot be reached.

    Warns:
        UserWarning: For each error finding, and each size at which the file is not the module.
    """
    from onnxpad.torch._exporter import export_and_fix  # noqa: PLC0415
    from onnxpad.torch._subject import Subject  # noqa: PLC0415

    asked = request(
        target,
        opset=opset_version or 19,
        any_size=any_size,
        custom_op=custom_op,
        verify=verify,
        dims=dims,
        runner=runner,
    )
    if not isinstance(asked.opset, int):
        raise OnnxPadError(f"opset_version must be a number, not '{asked.opset}'.")
    with _progress.shown("Exporting") as progress:
        result = export_and_fix(Subject(module, args, torch_options), f, asked, progress)
    loud = [
        f"{finding.code}: {finding.cause} {finding.remedy}"
        for finding in result.report.findings
        if finding.severity == "error" or (finding.severity == "warning" and finding.code in _OWN)
    ]
    for text in dict.fromkeys(loud):
        warnings.warn(text, stacklevel=2)
    return result
