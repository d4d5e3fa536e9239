"""Checks that threads and descriptors come back."""

import gc
import os
import sys
from contextlib import asynccontextmanager

import psutil

from tests.conformance import until
from tests.support.threads import end_idle


def held_now():
    end_idle()
    if sys.platform == "win32":
        process = psutil.Process()
        return {"task": process.num_threads(), "fd": process.num_handles()}
    return {kind: len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")}


@asynccontextmanager
async def resources_return(*, collect=False):
    """Unless `collect`, without the collector's help: what is closed lets go by itself."""

    def returned():
        if all(count <= before[kind] for kind, count in held_now().items()):
            return True
        if collect:
            gc.collect()
        return False

    before = held_now()
    gc.disable()
    try:
        yield
        await until(returned, f"threads and descriptors to go from {held_now()} back to {before}")
    finally:
        gc.enable()
