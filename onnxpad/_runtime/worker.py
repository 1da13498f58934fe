"""Runs models on a real runtime in a child process, so that a crash is only an answer."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxpad._report import OnnxPadError, brief
from onnxpad._runtime.backends import BACKENDS
from onnxpad._runtime.job import Answer, Job

MOST_SECONDS = 300

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from onnxpad._runtime.worker import serve; serve(sys.argv[2])"
)


class NotInstalled(OnnxPadError):
    """The runtime is missing, or does not start on this machine."""


class Worker(contextlib.AbstractContextManager["Worker"]):
    """`environment` is added to the child's; its PYTHONPATH can select another release."""

    def __init__(self, target: str, environment: Mapping[str, str] | None = None) -> None:
        self.target = target
        self._environment = dict(environment or {})
        self._process: subprocess.Popen[bytes] | None = None
        if target not in BACKENDS:
            raise NotInstalled(f"onnxpad cannot run {target}")
        module = BACKENDS[target][0]
        if "PYTHONPATH" not in self._environment and not _is_importable(module):
            raise NotInstalled(f"{module} is not installed")
        self.version = self._start()

    def run(self, job: Job) -> Answer:
        """A crash counts only in a fresh process: an earlier job may have damaged the memory."""
        was_used = self._used
        answer = self._ask(job)
        if answer.crashed and was_used and "no answer" not in str(answer.failure):
            answer = self._ask(job)
        return answer

    def close(self) -> None:
        if self._process is not None:
            process, self._process = self._process, None
            process.kill()
            with contextlib.suppress(OSError), process:
                pass

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> str:
        first = self._environment.get("PYTHONPATH", "").split(os.pathsep)
        # An explicit path keeps the working folder, which may hold a stranger's files, out of it.
        path = [*filter(None, (*first, *sys.path)), str(Path(__file__).parents[2])]
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-c", _START, json.dumps(path), self.target],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, **self._environment},
        )
        self._used = False
        greeting = self._exchange(None)
        if isinstance(greeting, Answer):
            self.close()
            raise NotInstalled(str(greeting.failure).rstrip("."))
        return str(greeting)

    def _ask(self, job: Job) -> Answer:
        if self._process is None:
            self._start()
        self._used = True
        answer: Answer = self._exchange(job)
        return answer

    def _exchange(self, job: Job | None) -> Any:
        process = self._process
        assert process is not None and process.stdin and process.stdout
        timer = threading.Timer(MOST_SECONDS, process.kill)
        timer.daemon = True
        timer.start()
        try:
            if job is not None:
                pickle.dump(job, process.stdin)
                process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = process.wait()
            timed_out = timer.finished.is_set()
            self.close()
            cause = f"no answer in {MOST_SECONDS} s" if timed_out else f"exit status {status}"
            return Answer(failure=f"the runtime crashed ({cause})", crashed=True)
        finally:
            timer.cancel()


def _is_importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def serve(target: str) -> None:
    """The child's side. Runtimes print to standard output, so answers take a copy of it."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send(message: object) -> None:
        answers.write(pickle.dumps(message))
        answers.flush()

    try:
        backend = BACKENDS[target][1]()
    except Exception as error:
        send(Answer(failure=brief(error)))
        return
    send(backend.version)
    with contextlib.suppress(EOFError):
        while job := pickle.load(sys.stdin.buffer):
            try:
                send(backend.run(job))
            except Exception as error:  # whatever a runtime raises is a refusal
                send(Answer(failure=brief(error, 400)))
