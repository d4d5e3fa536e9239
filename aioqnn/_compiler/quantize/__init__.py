"""Quantizes a float model with ONNX Runtime's tools."""
