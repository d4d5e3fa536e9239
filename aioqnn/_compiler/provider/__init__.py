"""Compiles one ONNX model to one graph, with ONNX Runtime's QNN provider."""
