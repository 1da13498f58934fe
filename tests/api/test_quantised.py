"""Pads between Quantize and Dequantize pairs."""

import pytest
from closeness import identical
from graphs import fix, ops, parse, the_pad

CONSTANTS = """float s = {0.03}, float other = {0.07}, int8 z = {-9}, float zero = {0},
    float[1,1,1,2] w = {1,2}, int64[8] p = {0,0,0,1,0,0,0,2}, int64[1] last = {-1},
    int64[1] end = {9}, int64[1] axis = {3}, float odd = {0.01}"""
Q, DQ = "QuantizeLinear", "DequantizeLinear"


def pair(given, made, scale="s"):
    return f" {made}_q = {Q} ({given}, {scale}, z) {made} = {DQ} ({made}_q, {scale}, z) "


def model(nodes, scale="s"):
    """`nodes` turn `a` into `b`."""
    body = f"{pair('x', 'a')} {nodes} {pair('b', 'c', scale)} y = Conv (c, w)"
    return parse(f"(float[1,1,2,5] x) => (float[?,?,?,?] y) <{CONSTANTS}> {{ {body} }}")


def fixed_and_the_same(run, given, **options):
    result = fix(given, verify=True, **options)
    assert "failed" not in {step.status for step in result.report.verification}
    assert identical(run(result.model, optimise=False), run(given, optimise=False))
    assert fix(result.model, **options).model == result.model
    return result.model


def test_a_zero_pad_folds_with_its_pair(run):
    given = model(pair("zero", "fill") + "b = Pad (a, p, fill)")
    assert ops(fixed_and_the_same(run, given)) == [Q, DQ, "Conv"]


@pytest.mark.parametrize(("fill", "scale"), [("zero", "other"), ("odd", "s")])
def test_a_pair_that_changes_values_stays(run, fill, scale):
    given = model(f"b = Pad (a, p, {fill})", scale)
    assert ops(fixed_and_the_same(run, given)) == [Q, DQ, "Pad", Q, DQ, "Conv"]


@pytest.mark.parametrize("scale", ["s", "other"])
def test_wrap_is_recognised_through_pairs_on_one_grid(run, scale):
    nodes = f"t = Slice (a, last, end, axis) {pair('t', 'u', scale)} b = Concat <axis = 3> (u, a)"
    result = fixed_and_the_same(run, model(nodes))
    if scale == "s":
        assert ops(result) == [Q, DQ, "Pad", Q, DQ, "Conv"]
        assert the_pad(result) == ("wrap", [0, 0, 0, 1, 0, 0, 0, 0])
    else:
        assert "Pad" not in ops(result)


def test_what_is_written_stays_quantised(run):
    result = fixed_and_the_same(run, model('b = Pad <mode = "wrap"> (a, p)'), target="ort-directml")
    makers = {node.output[0]: node.op_type for node in result.graph.node}
    moving = [node for node in result.graph.node if node.op_type in ("Slice", "Concat")]
    data = [name for n in moving for name in (n.input if n.op_type == "Concat" else n.input[:1])]
    assert (len(moving), {makers[name] for name in data}) == (3, {DQ})
