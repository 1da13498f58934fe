import numpy as np
import pytest
from graphs import REFLECT, WRAP, fix, parse

import onnxpad
from onnxpad._edit.editor import Editor
from onnxpad._forms import choice
from onnxpad._passes import fuse
from onnxpad._read.runs import amounts_of

EDGE = """(float[1,n] x) => (float[1,?] y) <int64[2] p = {2,1}, int64[1] a = {1}> {
    t = Pad <mode = "edge"> (x, p, "", a)
    y = Neg (t)
}"""


@pytest.fixture(autouse=True)
def forget_forms():
    choice.build.cache_clear()
    yield
    choice.build.cache_clear()


def outcomes(report):
    return [(step.subject, step.runtime.split()[0], step.status) for step in report.verification]


def assert_caught(model, folder, by):
    with pytest.raises(onnxpad.OnnxPadError, match=f"Verification against {by}") as caught:
        onnxpad.fix(parse(model), folder / "out.onnx")
    assert not caught.value.report.ok
    assert list(folder.iterdir()) == []


def test_a_right_rewrite_is_verified_three_ways(runtime):
    runtime("ort-cpu")
    assert outcomes(fix(EDGE, verify=True).report) == [
        ("rewrites", "the", "verified"),
        ("rewrites", "ort-cpu", "verified"),
        ("model", "ort-cpu", "verified"),
    ]


def test_a_wrong_form_is_caught(monkeypatch, tmp_path):
    right = choice.FORMS["Slice/Concat"]

    def upside_down(b, x, pad):
        return b.slice(right(b, x, pad), [(0, -1, -99)], step=-1)

    monkeypatch.setitem(choice.FORMS, "Slice/Concat", upside_down)
    assert_caught(REFLECT, tmp_path, "the definition")


def test_a_wrong_reading_is_caught(monkeypatch, tmp_path):
    def swapped(*arguments):
        return (found := amounts_of(*arguments)) and found[::-1]

    monkeypatch.setattr("onnxpad._read.runs.amounts_of", swapped)
    model = "(float[3] x) => (float[4] y) <int64[4] i = {2,0,1,2}> { y = Gather (x, i) }"
    assert_caught(model, tmp_path, "the definition")


def test_a_wrong_fusion_is_caught(monkeypatch, tmp_path):
    monkeypatch.setattr(fuse, "refusal", lambda *_: None)
    model = """(float[1,1,4] x) => (float[1,1,5] y) <int64[6] p = {0,0,1,0,0,1}> {
        t = Pad (x, p)
        y = AveragePool <kernel_shape = [4], pads = [1,1]> (t)
    }"""
    assert_caught(model, tmp_path, "the definition")


def test_a_right_form_wired_wrongly_is_caught(runtime, monkeypatch, tmp_path):
    runtime("ort-cpu")
    splice = Editor.splice

    def negated(editor, form, inputs, before):
        return editor.add("Neg", [splice(editor, form, inputs, before)], before=before)

    monkeypatch.setattr(Editor, "splice", negated)
    assert_caught(EDGE, tmp_path, "ort-cpu")


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (EDGE.replace("Neg", "RandomNormalLike"), "the model is random"),
        (REFLECT, "the original fails on this release: oversize-reflect"),
    ],
)
def test_a_model_that_cannot_be_compared_is_never_called_verified(runtime, model, reason):
    runtime("ort-cpu")
    step = fix(model, verify=True).report.verification[-1]
    assert (step.subject, step.status) == ("model", "not compared")
    assert reason in step.detail


def test_given_inputs_let_a_particular_model_be_compared(runtime):
    runtime("ort-cpu")
    model = parse(
        EDGE.replace("Neg (t)", "Reshape (t, s)").replace("<int", "<int64[2] s={1,8}, int")
    )
    assert fix(model, verify=True).report.verification[-1].status == "not compared"
    report = fix(model, verify=True, inputs={"x": np.ones((1, 5))}).report
    assert report.verification[-1].status == "verified"


def test_an_older_installed_release_is_named(environment_of, monkeypatch):
    monkeypatch.syspath_prepend(environment_of("ort-cpu@1.24")["PYTHONPATH"])
    [finding] = [f for f in fix(REFLECT, verify=True).report.findings if f.severity == "warning"]
    assert finding.code == "older-runtime"
    assert "-t ort-cpu@1.24" in finding.remedy


def test_the_definition_needs_no_onnxruntime(monkeypatch):
    monkeypatch.setattr("onnxpad._runtime.worker._is_importable", lambda _: False)
    statuses = [status for *_, status in outcomes(fix(EDGE, verify=True).report)]
    assert statuses == ["verified", "not compared", "not compared"]


@pytest.mark.parametrize("name", ["ort-webgpu", "ort-web", "openvino", "tract", "ort-cpu@1.24"])
def test_rewrites_run_on_an_installed_target(environment_of, monkeypatch, name):
    for variable, value in environment_of(name).items():
        monkeypatch.setenv(variable, value)
        if variable == "PYTHONPATH":
            monkeypatch.syspath_prepend(value)
    model = WRAP.replace("0,7,0,1", "0,9,0,-1")
    target = name.partition("@")[0]
    report = fix(model, target=target, verify=True).report
    assert ("rewrites", target, "not compared" if "@" in name else "verified") in outcomes(report)
    assert ("older-runtime" in [f.code for f in report.findings]) == ("@" in name)
