"""Graphs on which a rewrite is easily wrong, and files that are easily damaged."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import runtimes
from conv_nets import BLOCKED, conv_net
from graphs import REFLECT, ROOT, WRAP, codes, feeds_for, fix, ops, parse

import onnxpad
from onnxpad._runtime.job import Job
from onnxpad._trials.compare import distance, identical

pytestmark = pytest.mark.usefixtures("_in_a_folder")


def load(name):
    return onnx.parser.parse_model((ROOT / f"tests/faults/{name}.onnxtxt").read_text())


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    {
        "opset_function_default": {},
        "opset_resize10": {},
        "opset_only_in_function": {},
        "empty_batch_wrap": {},
        "empty_axis_pool": {},
        "custom_op_in_function_refused": {"custom_op": True},
        "custom_op_in_function_unloadable": {"custom_op": True},
        "omitted_fill_in_function": {"target": "tract"},
        "if_opset10_shapes": {"custom_op": True},
        "size_resize": {},
        "size_float_range": {},
        "slice_intmax_backward": {},
        "reflect_by_one_slice": {"target": "portable"},
    }.items(),
)
def test_the_result_computes_what_the_original_did(runtime, library, name, options, verify):
    model = load(name)
    result = fix(model, verify=verify, **options)
    feeds = feeds_for(model, 0 if "empty" in name else 10)
    original = fix(model, opset="keep").model if name.startswith("opset") else model
    got, wanted = (
        runtime("ort-cpu").run(Job(m.SerializeToString(), feeds, optimise=False, library=library))
        for m in (result.model, original)
    )
    assert (result.report.ok, got.failure, wanted.failure) == (True, None, None)
    assert distance(got.outputs, wanted.outputs) < 1e-6


def test_an_operator_that_would_change_stops_a_change_of_opset():
    with pytest.raises(onnxpad.OnnxPadError, match="Softmax"):
        fix(load("opset_lowers_softmax"), opset=12)


def test_a_float32_fill_in_a_float16_pad(run):
    x = np.ones((1, 2, 8, 8), "f4")
    wanted = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=1.5)
    assert identical(run(fix(load("fp16_float_fill")).model, x=x), wanted)


def test_a_rewrite_that_breaks_another_target_is_a_warning():
    model = load("empty_batch_wrap")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    harmed = [f.targets for f in fix(model).report.findings if f.code == "breaks-other-target"]
    assert any("ort-web" in targets for targets in harmed)


STRIDED = """(float[1,1,n] x) => (float[1,1,frames] y) <int64[6] p = {0,0,6,0,0,0}> {
    t = MaxPool <kernel_shape = [4], strides = [4]> (x) y = Pad <mode = "reflect"> (t, p)
}"""


def test_the_least_length_is_that_of_the_input():
    [finding] = [f for f in fix(STRIDED).report.findings if f.code == "short-input"]
    assert (finding.least_length, finding.dims) == (28, ("n",))


@pytest.mark.parametrize(("least", "stays"), [(27, False), (28, True)])
def test_a_limit_outside_the_stated_range_does_not_count(least, stays):
    result = fix(STRIDED, target="openvino", dims={"n": (least, None)})
    assert ("Pad" in ops(result.model)) == stays
    assert ("answers-where-it-raised" in codes(result.report)) != stays


@pytest.mark.parametrize(
    ("dims", "message"),
    [({"m": (1, 2)}, "no axis 'm'.*: n"), ({"n": (3, 2)}, "holds no length"), ({"n": 3}, "a pair")],
)
def test_a_bad_range_is_named(dims, message):
    with pytest.raises(onnxpad.OnnxPadError, match=message):
        fix(STRIDED, dims=dims)


def test_a_named_output_size_keeps_its_name():
    result = fix(REFLECT.replace("[2,11]", "[rows,columns]")).model
    assert [d.dim_param for d in result.graph.output[0].type.tensor_type.shape.dim] == [
        "rows",
        "columns",
    ]


def test_a_long_chain_of_concats_does_not_overflow_the_stack(run):
    chain = " ".join(f"p{i + 1} = Concat <axis = 0> (p{i}, none)" for i in range(1500))
    model = f"""(float[3] x) => (float[?] y) <int64[2] p0 = {{1,1}}, int64[0] none = {{}}> {{
        {chain} y = Pad <mode = "edge"> (x, p1500) }}"""
    assert run(fix(model).model, x=[1, 2, 3]).tolist() == [1, 1, 2, 3, 3]


@pytest.mark.parametrize(
    ("output", "message"),
    [("m.onnxtxt", "as text"), ("new/", "is a folder"), ("kept.onnx", "is read-only")],
)
def test_an_output_that_would_do_harm_is_refused(output, message):
    Path("kept.onnx").write_text("old")
    os.chmod("kept.onnx", 0o444)
    with pytest.raises(onnxpad.OnnxPadError, match=message):
        fix(WRAP, output=output)
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("kept.onnx", "old")]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such owners")
def test_a_replaced_file_keeps_its_owner_and_mode():
    Path("m.onnx").touch(0o640)
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown("m.onnx", *owner)
    fix(WRAP, output="m.onnx")
    status = os.stat("m.onnx")
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (*owner, 0o640)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_a_full_standard_output_is_one_message():
    with open("/dev/full", "w") as full:
        line = [sys.executable, "-m", "onnxpad", "targets"]
        ended = subprocess.run(line, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (ended.returncode, ended.stderr.count("\n")) == (2, 1)


def test_two_weights_files_of_one_name_stay_apart(run):
    models = []
    for folder, value in (("a", 1), ("b", 10)):
        model = parse("(float[1024] x) => (float[1024] y) { t = Add (x, w) y = Add (t, w) }")
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(np.full(1024, value, "f4"), "w")
        )
        os.mkdir(folder)
        onnx.save(model, f"{folder}/m.onnx", save_as_external_data=True, location="m.data")
        models.append(ir.load(f"{folder}/m.onnx"))
    graph, tensor = models[0].graph, models[1].graph.initializers["w"].const_value
    graph.register_initializer(other := ir.val("v", tensor.dtype, tensor.shape, const_value=tensor))
    graph[1].replace_input_with(1, other)
    onnxpad.fix(models[0], "out.onnx", verify=False)
    assert set(run(onnx.load("out.onnx"), x=np.zeros(1024))) == {11}


def test_threads_that_share_options_each_get_their_own_model():
    ort = runtimes.module("onnxruntime")
    models = [conv_net(BLOCKED[mode]) for mode in ("wrap", "edge", "reflect", "fill")]
    feeds, options = feeds_for(models[0]), ort.SessionOptions()
    wanted = [ort.InferenceSession(m.SerializeToString()).run(None, feeds) for m in models]
    with ThreadPoolExecutor(4) as pool:
        got = pool.map(lambda m: onnxpad.session(m, options=options).run(None, feeds), models * 5)
    assert distance(list(got), wanted * 5) == 0


@pytest.mark.parametrize("short", [0, 1])
def test_amounts_that_equal_same_at_every_size_become_auto_pad(run, short):
    """ceil(n / 2) is worked out in floats, as timm does. The look-alike differs from 1,000 on."""
    model = parse(f"""(float[1,1,n] x) => (float[?,?,?] y)
        <float half = {{0.5}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[2] z = {{0,0}},
         int64[1] far = {{{1000 if short else 2**40}}}, float[1,1,3] w = {{1,2,3}}> {{
        n = Shape <start = 2> (x) f = Cast <to = 1> (n) h = Mul (f, half) c = Ceil (h)
        k = Cast <to = 7> (c) a = Mul (k, two) b = Add (a, one) total = Sub (b, n)
        left = Div (total, two) rest = Sub (total, left) more = Div (n, far)
        right = Add (rest, more) p = Concat <axis = 0> (z, left, z, right)
        t = Pad (x, p) y = Conv <strides = [2]> (t, w)
    }}""")
    result = fix(model).model
    assert (ops(result) == ["Conv"]) != short
    for feeds in (feeds_for(model, length) for length in (7, 8, 2001)):
        assert distance(run(result, **feeds), run(model, **feeds)) < 1e-6
