"""The Open Inference Protocol: tensors in, tensors out. `parsing` and `answers` know no HTTP."""
