"""Recognising and reading model files, without the `onnx` package."""
