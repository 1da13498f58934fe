"""A model that is opened once and run many times, in this process or by the user's runner."""

from __future__ import annotations

import tempfile
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxpad import _targets
from onnxpad._files.load import Source
from onnxpad._files.weights import PROTOBUF_BYTES
from onnxpad._report import OnnxPadError, brief
from onnxpad._runtime import providers, sessions
from onnxpad._runtime.job import Job, Machine, RunnerLike
from onnxpad._runtime.library import library_for
from onnxpad._runtime.runner import Runner, interpreter
from onnxpad._runtime.worker import Worker

Opened = Callable[[dict[str, Any]], list[Any]]


def open_once(source: Source, target: str, runner: RunnerLike | None) -> Opened:
    """Both this and what it returns raise OnnxPadError."""
    if runner is not None:
        return _by_runner(source, _targets.parse(target)[0].name, runner)
    name = sessions.one_target(target).name
    session = sessions.open_model(source, name, providers.onnxruntime(name).SessionOptions())[0]

    def run(feeds: dict[str, Any]) -> list[Any]:
        try:
            return list(session.run(None, feeds))
        except Exception as error:  # onnxruntime's errors have no common base
            raise _failure(feeds, brief(error)) from None

    return run


def _by_runner(source: Source, target: str, runner: RunnerLike) -> Opened:
    python = interpreter(runner)
    machine: Machine = Worker(target, python=python) if python else Runner(target, runner)
    folder = tempfile.TemporaryDirectory("", "onnxpad-", ignore_cleanup_errors=True)
    path = Path(folder.name, "model.onnx")  # a copy, since converters write beside their input
    if source.path and source.weights.total_bytes > PROTOBUF_BYTES // 2:
        path = source.path
    else:
        path.write_bytes(source.weights.embed(source.skeleton))
    job = Job.of(str(path), source.skeleton.graph, library=library_for(source.skeleton))

    def run(feeds: dict[str, Any]) -> list[Any]:
        answer = machine.run(replace(job, feeds=feeds))
        if answer.failure is not None:
            raise _failure(feeds, answer.failure)
        return list(answer.outputs)

    weakref.finalize(run, folder.cleanup)
    weakref.finalize(run, machine.close)
    return run


def _failure(feeds: dict[str, Any], message: str) -> OnnxPadError:
    shapes = ", ".join(str(list(x.shape)) for x in feeds.values())
    return OnnxPadError(f"The model fails on a piece of shape {shapes}: {message.rstrip('.')}.")
