"""The compiler, which runs only in a child process.

No other package imports `onnx`, apart from the demo's code that writes its own models.
"""
