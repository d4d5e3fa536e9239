"""Quantizes a float ONNX model for QNN, with ONNX Runtime's tools, in a child process."""
