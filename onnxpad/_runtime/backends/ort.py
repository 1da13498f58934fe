"""onnxruntime, on one provider."""

from __future__ import annotations

import functools
import importlib
import tempfile
from typing import Any

from onnxpad._runtime import profile, providers
from onnxpad._runtime.job import Answer, Job

_WEIGHTS_OF_THE_PLACED_GRAPH = "session.optimized_model_external_initializers_file_name"


class OnnxRuntime:
    def __init__(self, target: str) -> None:
        self._target = target
        self._ort = providers.onnxruntime(target)
        self._ort.set_default_logger_severity(4)
        self._session = functools.lru_cache(maxsize=2)(self._open)
        self._first: Any = None
        self.version: str = self._ort.__version__
        if target == "ort-webgpu" and providers.uses_software_adapter():
            self.version += ", on a software adapter"
        elif target == "ort-qnn":
            self.version += ", in simulation"

    def _options(self, optimise: bool, library: str | None, cpu_fallback: bool) -> Any:
        options = self._ort.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not optimise:
            options.graph_optimization_level = self._ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if library:
            options.register_custom_ops_library(library)
        if not cpu_fallback:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        return options

    def _open(self, path: str, *settings: Any) -> Any:
        session = providers.open_session(path, self._target, self._options(*settings))
        self._first = self._first or session  # or WebGPU sets up its device anew for each model
        return session

    def run(self, path: str, job: Job) -> Answer:
        settings = (job.optimise, job.library, job.cpu_fallback)
        if job.optimised:
            options = self._options(*settings)
            options.optimized_model_filepath = job.optimised
            providers.open_session(path, self._target, options)
            return Answer()
        if not job.placement and self._target != "ort-qnn":  # on an NPU it always matters
            return Answer(self._session(path, *settings).run(None, job.feeds))
        with tempfile.TemporaryDirectory() as folder:
            options = self._options(*settings)
            options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
            if job.placed_graph:
                options.optimized_model_filepath = job.placed_graph
                options.add_session_config_entry(_WEIGHTS_OF_THE_PLACED_GRAPH, "placed.data")
            notes: tuple[str, ...] = ()
            if job.opener:
                module, _, name = job.opener.partition(":")
                opener = getattr(importlib.import_module(module), name)
                session, notes = opener(path, self._target, options)
            else:
                session = providers.open_session(path, self._target, options)
            for _ in range(job.repeats):
                outputs = session.run(None, job.feeds)
            runs = profile.finish(session)
        cpu = providers.PROVIDERS["ort-cpu"]
        off = [s.op_type for s in runs[-1] if s.provider == cpu and self._target != "ort-cpu"]
        return Answer(outputs, on_cpu=tuple(off), runs=runs, notes=notes)
