"""tract, told the sizes of its inputs as its users tell it."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import numpy as np

from onnxpad._runtime.job import Answer, Job, OpenModel


class Tract:
    def __init__(self, target: str) -> None:
        self._tract = importlib.import_module("tract")
        self.version: str = self._tract.version()

    def open(self, path: str, job: Job) -> OpenModel:
        return functools.partial(self._run, path)

    def _run(self, path: str, feeds: dict[str, Any]) -> Answer:
        model = self._tract.onnx().load(path)
        for index, x in enumerate(feeds.values()):
            element = "bool" if x.dtype == bool else f"{x.dtype.kind}{x.itemsize * 8}"
            model.set_input_fact(index, ",".join(map(str, (*x.shape, element))))
        for index in range(model.output_count()):
            model.set_output_fact(index, None)
        results = model.into_model().into_runnable().run(list(feeds.values()))
        return Answer([np.array(result.to_numpy()) for result in results])
