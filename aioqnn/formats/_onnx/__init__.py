"""Reading ONNX files, and the edits that they need before compiling."""
