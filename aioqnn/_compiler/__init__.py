"""The compiler. It runs only in a child process, and it alone imports `onnx`."""
