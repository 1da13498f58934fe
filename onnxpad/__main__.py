"""`python -m onnxpad`."""

from onnxpad._cli import main

main(prog_name="onnxpad")
