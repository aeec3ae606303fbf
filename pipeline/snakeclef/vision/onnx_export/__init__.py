"""Writing a network as an ONNX graph, in float32 or int8. `deploy/onnx_runtime.py` runs the graph."""
