"""How `onnxpad fix` grows with the number of nodes, and with the size of the weights."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from process import fix
from timing import cpu

# Ten nodes: a pad behind computed amounts, a hand-written wrap, and other work.
LAYER = """
    p# = Concat <axis = 0> (half, half) q# = Cast <to = 7> (p#)
    a# = Pad <mode = "reflect"> (t#, q#) b# = Relu (a#)
    l# = Slice (b#, last, far, one) r# = Slice (b#, zero, one, one)
    c# = Concat <axis = 1> (l#, b#, r#) d# = Tanh (c#)
    e# = Slice (d#, zero, eight, one) t@ = Add (e#, t#)"""
CONSTANTS = {"half": [0, 1], "zero": [0], "one": [1], "eight": [8], "last": [-1], "far": [2**62]}
HEADER = '<ir_version: 9, opset_import: ["" : 19]>'


def many_nodes(count, path):
    layers = (LAYER.replace("#", str(i)).replace("@", str(i + 1)) for i in range(count // 10))
    ends = f"(float[n,8] t0) => (float[n,8] t{count // 10})"
    model = onnx.parser.parse_model(f"{HEADER} g {ends} {{ {''.join(layers)} }}")
    for name, values in CONSTANTS.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(values), name))
    onnx.save(model, path)


def heavy_weights(path, count=6, side=10_000):
    steps = " ".join(f"t{i + 1} = MatMul (t{i}, w{i})" for i in range(count))
    model = onnx.parser.parse_model(
        f"{HEADER} g (float[1,2] x) => (float[1,{side}] t{count})"
        f'<int64[4] p = {{0,0,0,{side - 2}}}> {{ t0 = Pad <mode = "reflect"> (x, p) {steps} }}'
    )
    with path.with_name("weights").open("wb") as file:
        for i in range(count):
            tensor = model.graph.initializer.add(name=f"w{i}", dims=[side, side], data_type=1)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": "weights", "offset": file.tell(), "length": 4 * side * side}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.writelines(np.full(side, i + row, "f4").tobytes() for row in range(side))
    path.write_bytes(model.SerializeToString())


if __name__ == "__main__":
    print(cpu())
    with tempfile.TemporaryDirectory() as here, tempfile.TemporaryDirectory() as there:
        source, output, seconds = Path(here, "m.onnx"), Path(there, "m.onnx"), []
        for count in (10_000, 100_000):
            many_nodes(count, source)
            seconds.append(
                fix(source, output, "-t", "ort-cpu", "--no-verify", "--dim", "n=1..", rounds=2)[0]
            )
            assert len(onnx.load(output).graph.node) == count * 6 // 10
        print(f"100,000 nodes take {seconds[1] / seconds[0]:.1f} times as long as 10,000")
        heavy_weights(source)
        _, peak = fix(source, output)
        size = output.with_suffix(".onnx.data").stat().st_size
        print(f"{size / 1e9:.1f} GB of weights are fixed into another folder in {peak:.0f} MiB")
