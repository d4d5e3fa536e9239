"""Nothing of ours starts ONNX Runtime's telemetry, which would store a device id under HOME."""

import os
import subprocess
import sys

from tests.compiler.rewritten import model
from tests.support import needs

PROGRAM = """
import asyncio, os, sys, warnings
import aioqnn
async def main():
    async with aioqnn.open_graph(sys.argv[1]) as graph:
        assert "onnxruntime" in [part.backend for part in graph.parts]
        assert (await graph.execute([0.0, 2.0]))["y"].tolist() == [[1]]
warnings.simplefilter("ignore")
asyncio.run(main())
assert "onnxruntime" in sys.modules and "ORT_DISABLE_TELEMETRY" not in os.environ
"""


@needs.linux("HOME")
def test_a_model_with_host_parts_leaves_an_empty_home_empty(tmp_path):
    path, home = tmp_path / "m.onnx", tmp_path / "home"
    text = "(float[2] x) => (int64[1, ?] y) { y = NonZero(x) }"
    path.write_bytes(model(text).SerializeToString())
    home.mkdir()
    # Only these, since ONNX Runtime also keeps quiet where it sees a CI service's variables.
    variables = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    variables |= {"HOME": str(home), "AIOQNN_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-c", PROGRAM, path]
    done = subprocess.run(command, env=variables, cwd=needs.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert list(home.rglob("*")) == []
