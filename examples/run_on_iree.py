"""A runner for IREE, a runtime that onnxpad knows nothing about.

pip install iree-base-compiler iree-base-runtime
onnxpad fix model.onnx --runner "python examples/run_on_iree.py"
"""

import sys

import numpy as np
import onnx
from iree import compiler, runtime
from iree.compiler.extras import onnx_importer

_, path, inputs, outputs = sys.argv
model = onnx.load(path)
if model.opset_import[0].version < 17:  # IREE imports few older operators
    model = onnx.version_converter.convert_version(model, 17)
info = onnx_importer.ModelInfo(onnx.shape_inference.infer_shapes(model))
module = info.create_module(compiler.ir.Context()).operation
onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
binary = compiler.compile_str(module.get_asm(), target_backends=["llvm-cpu"], input_type="onnx")

main = runtime.load_vm_flatbuffer(binary, driver="local-sync")[model.graph.name]
with np.load(inputs) as feeds:
    results = main(*(feeds[value.name] for value in model.graph.input if value.name in feeds))
np.savez(outputs, *(y.to_host() for y in (results if isinstance(results, tuple) else [results])))
