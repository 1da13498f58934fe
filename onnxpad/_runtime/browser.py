"""onnxruntime-web on WebGPU in Chromium, driven by Playwright."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from onnxpad._report import OnnxPadError
from onnxpad._runtime.job import Answer, Job

PACKAGE_VARIABLE = "ONNXPAD_ORT_WEB"
# Requests are answered by Playwright and never leave the browser. WebGPU needs a secure origin.
ORIGIN = "https://onnxpad.invalid"

_FLAGS = (
    "--enable-unsafe-webgpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
)
_RUN = """async ({model, feeds, verbose}) => {
  const views = {
    float32: Float32Array, float64: Float64Array, float16: globalThis.Float16Array ?? Uint16Array,
    int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array, bool: Uint8Array,
    uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
  };
  const decode = hex => Uint8Array.from(hex.match(/../g) ?? [], pair => parseInt(pair, 16));
  const encode = ({buffer, byteOffset, byteLength}) => Array.from(
    new Uint8Array(buffer, byteOffset, byteLength), n => n.toString(16).padStart(2, "0")).join("");
  const options = {executionProviders: ["webgpu"], logSeverityLevel: verbose ? 0 : 4};
  const session = await ort.InferenceSession.create(decode(model), options);
  try {
    const inputs = {};
    for (const {name, type, dims, data} of feeds)
      inputs[name] = new ort.Tensor(type, new views[type](decode(data).buffer), dims);
    const results = await session.run(inputs);
    return session.outputNames.map(name => results[name])
      .map(({type, dims, data}) => ({type, dims, data: encode(data)}));
  } finally {
    await session.release();
  }
}"""


@contextlib.contextmanager
def launch() -> Iterator[Any]:
    """A headless Chromium with WebGPU."""
    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    with importlib.import_module("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_FLAGS)


class Browser:
    def __init__(self) -> None:
        if PACKAGE_VARIABLE not in os.environ:
            raise OnnxPadError(
                f"{PACKAGE_VARIABLE} does not name an onnxruntime-web package folder."
            )
        package = Path(os.environ[PACKAGE_VARIABLE])
        self.version: str = json.loads((package / "package.json").read_bytes())["version"]
        self._log: list[str] = []
        self._open = contextlib.ExitStack()  # for as long as this process lives
        self._page = page = self._open.enter_context(launch()).new_page()
        page.on("console", lambda message: self._log.append(message.text))
        page.route(f"{ORIGIN}/", lambda route: route.fulfill(body="", content_type="text/html"))
        page.route(
            f"{ORIGIN}/ort*",
            lambda route: route.fulfill(path=package / "dist" / route.request.url.split("/")[-1]),
        )
        self._load()
        if not page.evaluate("async () => Boolean(await navigator.gpu?.requestAdapter())"):
            raise OnnxPadError("Chromium has no WebGPU adapter.")

    def _load(self) -> None:
        self._page.goto(f"{ORIGIN}/")
        self._page.add_script_tag(url="/ort.min.js")

    def run(self, job: Job) -> Answer:
        model = job.model if isinstance(job.model, bytes) else Path(job.model).read_bytes()
        feeds = [
            {"name": name, "type": x.dtype.name, "dims": list(x.shape), "data": x.tobytes().hex()}
            for name, x in job.feeds.items()
        ]
        self._log.clear()
        request = {"model": model.hex(), "feeds": feeds, "verbose": job.placement}
        try:
            results = self._page.evaluate(_RUN, request)
        except Exception:
            self._load()  # after a kernel throws, onnxruntime-web runs no other
            raise
        outputs = [
            np.frombuffer(bytes.fromhex(output["data"]), output["type"]).reshape(output["dims"])
            for output in results
        ]
        missing = re.findall(
            r"kernel not found in registries for Op type: (\w+)", "\n".join(self._log)
        )
        return Answer(outputs, on_cpu=tuple(missing))
