"""ncnn, in float32, after its converter pnnx."""

from __future__ import annotations

import importlib
import importlib.util
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from onnxpad._report import OnnxPadError
from onnxpad._runtime.job import Answer, Job

_SHORTCUTS = ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage", "packing_layout")
_TYPES = {"float32": "f32", "float16": "f16", "int32": "i32", "int64": "i64", "uint8": "u8"}


class Ncnn:
    def __init__(self, target: str) -> None:
        self._ncnn = importlib.import_module("ncnn")
        self.version: str = self._ncnn.__version__
        # Importing the package would need torch, which the program in it does not.
        package = importlib.util.find_spec("pnnx")
        converter = package and shutil.which("pnnx", path=Path(str(package.origin)).parent)
        if not converter:
            raise OnnxPadError("pnnx is not installed.")
        self._pnnx: str = converter

    def run(self, path: str, job: Job) -> Answer:
        with tempfile.TemporaryDirectory() as name, self._ncnn.Net() as net:
            folder = Path(name)
            batch_axes = self._convert(path, job, folder)
            for shortcut in _SHORTCUTS:
                setattr(net.opt, f"use_{shortcut}", False)
            if net.load_param(f"{folder}/m.ncnn.param") or net.load_model(f"{folder}/m.ncnn.bin"):
                return Answer(failure="ncnn does not load what pnnx made of it")
            outputs = []
            with net.create_extractor() as extractor:
                for index, x in enumerate(job.feeds.values()):
                    blob = f"in{index}"
                    extractor.input(blob, self._ncnn.Mat(x, batch_index=batch_axes[blob]).clone())
                for blob in (blob for blob in batch_axes if blob.startswith("out")):
                    status, y = extractor.extract(blob)
                    if status or y.empty():
                        return Answer(failure="ncnn gives no output")
                    outputs.append(y.numpy(batch_index=batch_axes[blob]).copy())
            return Answer(outputs)

    def _convert(self, path: str, job: Job, folder: Path) -> dict[str, int]:
        """Returns the axis that pnnx took for the batch of each input and output."""
        shutil.copy(path, folder / "m.onnx")  # it writes beside its input
        shapes = ",".join(
            f"[{','.join(map(str, x.shape))}]{_TYPES.get(x.dtype.name, '')}"
            for x in job.feeds.values()
        )
        line = [self._pnnx, "m.onnx", f"inputshape={shapes}", "fp16=0"]
        if status := subprocess.run(line, cwd=folder, capture_output=True, check=False).returncode:
            raise OnnxPadError(f"pnnx does not convert it (exit status {status})")
        example = (folder / "m_ncnn.py").read_text("utf-8")
        found = re.finditer(r"\b((?:in|out)\d+)\.numpy\(.*?batch_index=(\d+)", example)
        return {match[1]: int(match[2]) for match in found}
