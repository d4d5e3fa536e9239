"""Reads and writes ONNX files directly, so that a compiled model needs no `onnx` package."""
