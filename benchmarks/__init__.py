"""Run each from the checkout, as `python -m benchmarks.NAME`. docs/performance.md has results."""

import os

# Before any of them imports ONNX Runtime, which would otherwise start its telemetry.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
