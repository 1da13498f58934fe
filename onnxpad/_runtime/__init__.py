"""The only importer of onnxruntime and of the other runtimes."""
