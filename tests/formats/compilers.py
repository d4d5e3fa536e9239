"""Compiles in other processes, and ones that never end."""

import anyio
import psutil

PREPARE = """
import asyncio, sys
from aioqnn._prepare.load import prepare
from aioqnn._prepare.target import make_target
async def main():
    print((await prepare(sys.argv[1], await make_target())).cache)
asyncio.run(main())
"""


class Stuck:
    """A folder to import a compiler from that never ends."""

    def __init__(self, folder):
        self.folder, self._seen = folder, {}
        folder.mkdir()
        mark = f"os.mkdir({str(folder / 'pid-')!r} + str(os.getpid()))"
        (folder / "onnxruntime.py").write_text(f"import os, time; {mark}; time.sleep(100)")

    def processes(self):
        """Every one that has started."""
        for path in set(self.folder.glob("pid-*")) - self._seen.keys():
            self._seen[path] = psutil.Process(int(path.name[4:]))
        return list(self._seen.values())

    async def started(self):
        await until(self.processes)
        return self.processes()[0]


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.01)


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
