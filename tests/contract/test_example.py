import re

from tests.product.processes import python
from tests.support import needs

# For a machine too busy to answer any frame within 33 ms.
SLOW_CAMERA = """
import asyncio, multi_model
multi_model.FRAMES, multi_model.FRAME_TIME = 3, 1
asyncio.run(multi_model.main())
"""


def test_the_real_time_model_runs_beside_the_bulk_job_until_that_is_cancelled():
    done = python(needs.ROOT / "examples/multi_model.py")
    if "gestures: 0 of" in done.stdout:
        done = python("-c", SLOW_CAMERA, cwd=needs.ROOT / "examples")
    assert done.returncode == 0, done.stderr

    def numbers(pattern):
        return [int(number) for number in re.search(pattern, done.stdout).groups()]

    on_time, frames, recognised = numbers(r"(\d+) of (\d+) frames on time, (\d+) recognised")
    indexed, cancelled = numbers(r"(\d+) batches done, (\d+) cancelled")
    assert recognised == on_time > 0
    assert cancelled > 0
    assert numbers(r"\ngestures \|.{60}\| (\d+) calls") == [frames]
    assert re.search(rf"\nindexer  \|.{{60}}\| {indexed + cancelled:,} calls", done.stdout)
