"""Reading ONNX files in place, so that loading a compiled model needs no `onnx` package."""
