"""The program that renders chat templates, in a process of its own. `_template` starts it.

A template is code from whoever published the model. Jinja's sandbox keeps it from files and from
Python's internals, but not from looping for ever or filling memory. Only a process can be stopped
in the middle of either. It imports nothing of aioqnn, so it starts quickly and stays small.

Each line of its input is a request in JSON, and each line of its output is the answer to one.
"""

import contextlib
import faulthandler
import functools
import json
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class RejectedError(Exception):
    """Raised when a chat template refuses a conversation by calling ``raise_exception``."""


class GenerationTag(Extension):
    """Lets Jinja read the ``{% generation %}`` tag, which it then renders as just its content.

    Chat templates use the tag to mark the assistant's words for training.
    """

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _reject(message: object) -> NoReturn:
    raise RejectedError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The ``tojson`` filter for chat templates, which calls `json.dumps` with these arguments.

    Models are trained on plain JSON, and Jinja's own filter sorts keys and escapes HTML.
    """
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.lru_cache(1)
def _compiled(source: str) -> Template:
    """Compile a chat template's `source`, with transformers' settings and helpers."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _reject
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return environment.from_string(source)


def _answer(source: str, variables: dict[str, Any], most_characters: int) -> tuple[str, str]:
    """Render the chat template `source` with `variables`, and return an outcome and a text.

    The outcome is "text" with the prompt, or "long" if that is over `most_characters`. It is
    "rejected" with the reason if the template refuses the conversation, and "failed" with the error
    if it breaks.
    """
    try:
        pieces, size = [], 0
        for piece in _compiled(source).generate(variables):
            pieces.append(piece)
            if (size := size + len(piece)) > most_characters:
                return "long", ""
        return "text", "".join(pieces)
    except RejectedError as error:
        return "rejected", str(error)[:500]
    except MemoryError:
        return "failed", "it takes too much memory"
    except Exception as error:  # a template may raise anything
        return "failed", str(error)[:500]


def main(seconds: float, most_bytes: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    if sys.platform != "win32":
        import resource

        with contextlib.suppress(ValueError, OSError):  # a lower limit is set already
            resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, most_bytes))
    for line in sys.stdin.buffer:
        # This timer ends the process from a C thread, even while one operation holds the GIL.
        faulthandler.dump_traceback_later(seconds, exit=True)
        answer = json.dumps(_answer(*json.loads(line)))
        faulthandler.cancel_dump_traceback_later()
        print(answer, flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
