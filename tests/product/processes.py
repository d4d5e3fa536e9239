"""Running the product as its users do: in a process of its own."""

import os
import subprocess
import sys


def environment(**changes):
    """This process's variables, but never the developer's own telemetry settings."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    return {name: str(value) for name, value in (kept | changes).items() if value is not None}


def call(*command, cwd=None, **variables):
    return subprocess.run(
        [os.fspath(word) for word in command],
        cwd=cwd,
        env=environment(**{"PYTHONIOENCODING": "utf-8"} | variables),
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )


def python(*arguments, **options):
    return call(sys.executable, *arguments, **options)
