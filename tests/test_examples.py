"""Every example runs, and the README shows what they really print."""

import re
import subprocess
import sys

import pytest
import runtimes
from graphs import ROOT

from onnxpad._runtime.backends.browser import launch

pytestmark = pytest.mark.usefixtures("_in_a_folder")
README = (ROOT / "README.md").read_text()


def example(name, *arguments):
    return [sys.executable, ROOT / f"examples/{name}.py", *arguments]


def test_no_example_is_left_out():
    names = {path.stem for path in ROOT.glob("examples/*.py")}
    assert names == {"audio", "browser", "panorama", "quickstart"}


def test_the_readme_shows_the_real_output_of_the_quickstart(runtime):
    if (version := runtime("ort-cpu").version) < "1.27":
        pytest.skip(f"onnxruntime {version} reads stray memory here, and does not raise")
    printed = subprocess.check_output(example("quickstart"), text=True)
    assert re.sub(r"1\.\d+\.\d+", "", printed) in re.sub(r"1\.\d+\.\d+", "", README)


def test_the_readmes_commands_run(environment_of, library):
    subprocess.run(example("quickstart"), check=True, capture_output=True)
    lines = re.findall(r"^onnxpad .*clip.*", README, re.M)
    assert len(lines) >= 4
    for line in lines:
        command = f"{sys.executable} -m {line}"
        result = subprocess.run(command, shell=True, env=environment_of("ort-webgpu"), check=False)
        assert result.returncode == line.startswith("onnxpad check clip.onnx"), line


def test_the_readmes_python_runs(library):
    runtimes.module("onnxpad.torch")
    subprocess.run(example("quickstart"), check=True, capture_output=True)
    [code] = re.findall(r"```python\n(.*?)```", README, re.S)
    subprocess.run([sys.executable, "-c", code], check=True)


def test_ci_calls_the_readmes_test_command():
    [line] = re.findall(r"^pip install .*pytest.*", README, re.M)
    assert line in (ROOT / ".ci/run").read_text().splitlines()


@pytest.mark.parametrize("name", ["audio", "panorama"])
def test_the_torch_examples(runtime, name):
    runtime("ort-cpu"), runtimes.module("onnxpad.torch")
    assert "equal to torch" in subprocess.check_output(example(name), text=True).lower()


def test_the_page_in_a_real_browser(runtime):
    runtime("ort-web")
    package = runtimes.environment("ort-web")["ONNXPAD_ORT_WEB"]
    pipe = {"stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(example("browser", package), **pipe) as server:
        try:
            address, verdicts = server.stdout.readline().split()[-1], {}
            with launch() as browser:
                for query in ("", "?webgpu"):
                    page = browser.new_page()
                    page.goto(address + query)
                    status = page.get_by_text(re.compile("^(Ran on|Failed)"))
                    assert status.text_content(timeout=120_000).startswith("Ran on")
                    verdicts[query] = page.locator("output").all_text_contents()[1:]
        finally:
            server.kill()
    assert verdicts == {
        "": ["100% of values wrong, and no error", "Exact"],
        "?webgpu": ["Exact", "Exact"],
    }
