"""The child's side of a worker: reads jobs from standard input, and writes an answer to each."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
from pathlib import Path

from onnxpad._report import brief
from onnxpad._runtime.backends import BACKENDS
from onnxpad._runtime.job import Answer


def serve(target: str, scratch: str) -> None:
    # Runtimes print to standard output, and converters may read standard input.
    jobs, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def send(message: object) -> None:
        answers.write(pickle.dumps(message))
        answers.flush()

    try:
        module, _, name = BACKENDS[target][1].partition(":")
        backend = getattr(importlib.import_module(f"{__package__}.backends.{module}"), name)(target)
    except Exception as error:
        send(Answer(failure=brief(error)))
        return
    send(backend.version)
    held, path, count = None, Path(scratch, "none"), 0
    with contextlib.suppress(EOFError):
        while job := pickle.load(jobs):
            try:
                if isinstance(job.model, bytes) and job.model != held:
                    path.unlink(missing_ok=True)
                    count += 1  # a new name for each, since backends remember a model by its path
                    held, path = job.model, Path(scratch, f"model{count}.onnx")
                    path.write_bytes(held)
                send(backend.run(job.model if isinstance(job.model, str) else str(path), job))
            except Exception as error:  # whatever a runtime raises is a refusal
                send(Answer(failure=brief(error, 400)))
