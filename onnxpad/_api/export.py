"""`export`. It is apart from `onnxpad.torch` so that it can be named without torch installed."""

from __future__ import annotations

import os
import warnings
from typing import IO, Any

from onnxpad._api.request import Targets
from onnxpad._api.result import Result


def export(
    module: Any,
    args: Any = (),
    f: str | os.PathLike[str] | IO[bytes] | None = None,
    *,
    target: Targets = "ort-cpu",
    opset_version: int | None = 19,
    **torch_options: Any,
) -> Result:
    """`torch.onnx.export` for any pad at any rank, followed by `fix` and a comparison with torch.

    Args:
        module: A module, a TorchScript module or an ExportedProgram.
        args: Example inputs. An ExportedProgram has its own.
        f: Where to write the model. With None, it is only in the result.
        target: As for `fix`.
        opset_version: The opset of the file.
        torch_options: Passed to `torch.onnx.export`, such as `dynamo` and `dynamic_shapes`.

    Raises:
        OnnxPadError: An argument cannot be used, or the opset cannot be reached.

    Warns:
        UserWarning: For each error finding, such as padding that was frozen at the example's size.
    """
    from onnxpad.torch._exporter import export_and_fix  # noqa: PLC0415

    result = export_and_fix(module, args, f, target, opset_version or 19, torch_options)
    errors = [finding for finding in result.report.findings if finding.severity == "error"]
    for text in dict.fromkeys(f"{e.code}: {e.cause} {e.remedy}" for e in errors):
        warnings.warn(text, stacklevel=2)
    return result
