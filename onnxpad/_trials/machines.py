"""What can run each target here, and how precise it is."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from onnxpad._report import OnnxPadError
from onnxpad._runtime.backends import BACKENDS
from onnxpad._runtime.job import Job, Machine
from onnxpad._runtime.runner import Runner, RunnerLike, interpreter
from onnxpad._runtime.worker import NotInstalled, Worker
from onnxpad._targets import DEFAULT, Target
from onnxpad._trials.compare import ROUNDING, distance

_CONTROL = """<ir_version: 7, opset_import: ["" : 13]>
control (float[1,4,6,6] x) => (float[1,4,6,6] y) { [mix] y = Conv <kernel_shape = [1,1]> (x, w) }"""
_COARSEST = 0.03


@dataclass(frozen=True)
class Bench:
    """A target that runs here. `error` is its own in a model with no padding: 0 for float32."""

    target: Target
    machine: Machine
    error: float

    @property
    def installed(self) -> Target:
        return self.target.installed(self.machine.version)

    @property
    def is_older(self) -> bool:
        assumed = self.target.release.release
        return self.installed.release.release[: len(assumed)] < assumed

    def __str__(self) -> str:
        return f"{self.target.name} {self.machine.version}".strip()


class Machines(contextlib.AbstractContextManager["Machines"]):
    """Child processes start at once, so that they load while the model is read.

    A `runner` serves the one target.
    """

    def __init__(self, targets: Sequence[Target], runner: RunnerLike | None = None) -> None:
        self._targets, self._is_the_users = targets, runner is not None
        self._machines: dict[str, Machine | NotInstalled] = {}
        self._benches: dict[Target, Bench | str] = {}
        if runner is None:
            for target in targets:
                self._start(target.name)
        elif (python := interpreter(runner)) is None:
            self._machines[targets[0].name] = Runner(targets[0].name, runner)
        elif targets[0].name in BACKENDS:
            self._machines[targets[0].name] = Worker(targets[0].name, python=python)
        else:
            raise OnnxPadError(
                f"A bare interpreter can serve only {', '.join(BACKENDS)}. Name one with -t, or "
                f"give the interpreter a script."
            )
        self._own: Worker | NotInstalled | None = None

    def __exit__(self, *_: object) -> None:
        for machine in (*self._machines.values(), self._own):
            if machine and not isinstance(machine, NotInstalled):
                machine.close()

    def benches(self) -> list[Bench]:
        return [bench for bench in map(self.of, self._targets) if isinstance(bench, Bench)]

    def of(self, target: Target) -> Bench | str:
        """The bench, or why there is none. Raises if it is the user's runner that fails."""
        if target not in self._benches:
            try:
                if isinstance(machine := self._machines[target.name], NotInstalled):
                    raise machine
                self._benches[target] = Bench(target, machine, own_error(machine))
            except NotInstalled as reason:
                if self._is_the_users:
                    raise OnnxPadError(
                        f"The runner fails on a small model with no padding in it: {reason}."
                    ) from None
                self._benches[target] = str(reason)
        return self._benches[target]

    def reference(self) -> Worker:
        """Our own onnxruntime, which tells what a model computes. Raises NotInstalled."""
        if self._own is None:
            shared = None if self._is_the_users else self._machines.get(DEFAULT)
            self._own = shared if isinstance(shared, Worker | NotInstalled) else _worker(DEFAULT)
        if isinstance(self._own, NotInstalled):
            raise self._own
        return self._own

    def _start(self, name: str) -> None:
        self._machines[name] = self._machines.get(name) or _worker(name)


def _worker(name: str) -> Worker | NotInstalled:
    try:
        return Worker(name)
    except NotInstalled as reason:
        return reason


def own_error(machine: Machine) -> float:
    """Raises NotInstalled if it cannot run a model with no padding."""
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in ((1, 4, 6, 6), (4, 4, 1, 1)))
    model = onnx.parser.parse_model(_CONTROL)
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    answer = machine.run(Job(model.SerializeToString(), {"x": x}))
    if answer.failure:
        raise NotInstalled(answer.failure.rstrip("."))
    wanted = np.einsum("oc,nchw->nohw", w[..., 0, 0], x)
    error = distance(answer.outputs[0], wanted)
    if math.isinf(error) and np.shape(answer.outputs[0]) != wanted.shape:
        raise NotInstalled(
            f"its output has shape {np.shape(answer.outputs[0])}, not {wanted.shape}"
        )
    if error > _COARSEST:
        raise NotInstalled("it gives wrong values")
    return error if error > ROUNDING / 10 else 0.0
