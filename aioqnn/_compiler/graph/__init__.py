"""An ONNX graph as the compiler sees it: its nodes, shapes, weights and CPU results."""
