"""Run a Markdown page's Python blocks in order, in one namespace and on one event loop."""

import ast
import asyncio
import inspect
import re
import sys
import textwrap
from pathlib import Path

FENCE = re.compile(r"^( *)```(\w*)([^\n]*)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    """Each block's code, padded so that its line numbers are the page's, and if it can run."""
    text = page.read_text("utf-8")
    for match in FENCE.finditer(text):
        if match[2] == language:
            padding = "\n" * text.count("\n", 0, match.start(4))
            yield padding + textwrap.dedent(match[4]), "fragment" not in match[3]


def compiled(source, page):
    return compile(source, str(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


if __name__ == "__main__":
    page, namespace = Path(sys.argv[1]), {"__name__": "__main__"}
    with asyncio.Runner() as runner:
        for source, runs in blocks(page, "python"):
            if runs and inspect.iscoroutine(result := eval(compiled(source, page), namespace)):
                runner.run(result)
