"""Starts a program so that it, and all that it starts, can be stopped."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from onnxpad._runtime.job import NO_USAGE_REPORTS


def start(
    line: Sequence[str], environment: Mapping[str, str], **streams: Any
) -> subprocess.Popen[bytes]:
    variables = {**os.environ, **environment, **NO_USAGE_REPORTS}
    return subprocess.Popen(line, env=variables, start_new_session=True, **streams)


def kill(process: subprocess.Popen[bytes]) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
