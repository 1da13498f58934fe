"""Each runtime behind one interface. These run in a child process, since several can crash."""

from __future__ import annotations

import functools
import importlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from onnxpad._runtime import profile, providers
from onnxpad._runtime.job import Answer, Backend, Job

_WEIGHTS_OF_THE_PLACED_GRAPH = "session.optimized_model_external_initializers_file_name"


def _identity_model() -> bytes:
    """A ModelProto of y = Identity(x), encoded here since importing onnx would take a second."""

    def field(number: int, *parts: bytes) -> bytes:
        return bytes([number << 3 | 2, sum(map(len, parts))]) + b"".join(parts)

    scalar = field(2, field(1, b"\x08\x01", field(2)))
    node = field(1, field(1, b"x"), field(2, b"y"), field(4, b"Identity"))
    ends = field(11, field(1, b"x"), scalar), field(12, field(1, b"y"), scalar)
    return b"\x08\x07" + field(7, node, field(2, b"g"), *ends) + field(8, b"\x10\x0d")


class OnnxRuntime:
    def __init__(self, target: str) -> None:
        self._target = target
        self._ort = providers.onnxruntime(target)
        self._ort.set_default_logger_severity(4)
        self._session = functools.lru_cache(maxsize=2)(self._open)
        self.version: str = self._ort.__version__
        if target == "ort-webgpu" and providers.uses_software_adapter():
            self.version += ", on a software adapter"
        # Shows that the provider starts, and keeps WebGPU from setting up its device for each job.
        self._first = self._open(_identity_model(), True, None, True)

    def _options(self, optimise: bool, library: str | None, cpu_fallback: bool) -> Any:
        options = self._ort.SessionOptions()
        options.log_severity_level = 4
        if not optimise:
            options.graph_optimization_level = self._ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if library:
            options.register_custom_ops_library(library)
        if not cpu_fallback:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        return options

    def _open(self, model: str | bytes, *settings: Any) -> Any:
        return providers.open_session(model, self._target, self._options(*settings))

    def run(self, job: Job) -> Answer:
        settings = (job.optimise, job.library, job.cpu_fallback)
        if not job.placement:
            return Answer(self._session(job.model, *settings).run(None, job.feeds))
        with tempfile.TemporaryDirectory() as folder:
            options = self._options(*settings)
            options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
            if job.placed_graph:
                options.optimized_model_filepath = job.placed_graph
                options.add_session_config_entry(_WEIGHTS_OF_THE_PLACED_GRAPH, "placed.data")
            opener = _as_users_do if job.as_users_do else providers.open_session
            session = opener(job.model, self._target, options)
            for _ in range(job.repeats):
                outputs = session.run(None, job.feeds)
            runs = profile.finish(session)
        cpu = providers.PROVIDERS["ort-cpu"]
        off = [s.op_type for s in runs[-1] if s.provider == cpu and self._target != "ort-cpu"]
        return Answer(outputs, on_cpu=tuple(off), runs=runs)


def _as_users_do(model: Any, target: str, options: Any) -> Any:
    from onnxpad._runtime.session import session  # noqa: PLC0415

    return session(model, target=target, options=options)


class OpenVino:
    def __init__(self) -> None:
        module = importlib.import_module("openvino")
        self.version: str = module.__version__.partition("-")[0]
        self._core = module.Core()

    def run(self, job: Job) -> Answer:
        model = self._core.read_model(job.model)
        # One thread is the worse case: it swallows errors that several would raise.
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
        compiled = self._core.compile_model(model, "CPU", settings)
        results = compiled(list(job.feeds.values()))
        return Answer([np.array(output) for output in results.values()])


class Tract:
    def __init__(self) -> None:
        self._tract = importlib.import_module("tract")
        self.version: str = self._tract.version()

    def run(self, job: Job) -> Answer:
        with tempfile.TemporaryDirectory() as folder:
            path = job.model
            if isinstance(path, bytes):
                Path(folder, "model.onnx").write_bytes(path)
                path = f"{folder}/model.onnx"
            model = self._tract.onnx().load(path)
        for index, x in enumerate(job.feeds.values()):  # tract plans for stated sizes
            element = "bool" if x.dtype == bool else f"{x.dtype.kind}{x.itemsize * 8}"
            model.set_input_fact(index, ",".join(map(str, (*x.shape, element))))
        for index in range(model.output_count()):
            model.set_output_fact(index, None)
        results = model.into_model().into_runnable().run(list(job.feeds.values()))
        return Answer([np.array(result.to_numpy()) for result in results])


class OpenCv:
    def __init__(self) -> None:
        self._cv = importlib.import_module("cv2")
        self.version: str = self._cv.__version__

    def run(self, job: Job) -> Answer:
        model = np.frombuffer(job.model, np.uint8) if isinstance(job.model, bytes) else job.model
        net = self._cv.dnn.readNetFromONNX(model)
        for name, x in job.feeds.items():
            # Without this, the last axis of a rank-3 array is taken for colour channels.
            net.setInput(self._cv.Mat(x, wrap_channels=False), name)
        return Answer([np.array(net.forward())])


def _browser() -> Backend:
    from onnxpad._runtime.browser import Browser  # noqa: PLC0415

    return Browser()


BACKENDS: dict[str, tuple[str, Callable[[], Backend]]] = {
    "ort-cpu": ("onnxruntime", functools.partial(OnnxRuntime, "ort-cpu")),
    "ort-cuda": ("onnxruntime", functools.partial(OnnxRuntime, "ort-cuda")),
    "ort-webgpu": ("onnxruntime", functools.partial(OnnxRuntime, "ort-webgpu")),
    "ort-web": ("playwright", _browser),
    "openvino": ("openvino", OpenVino),
    "tract": ("tract", Tract),
    "opencv": ("cv2", OpenCv),
}
"""By target: the module without which it cannot be installed, and how to start it."""
