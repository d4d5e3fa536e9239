"""``aioqnn serve``: serves models over HTTP, with the Open Inference Protocol and OpenAI's API."""

import os
import re
import sys
from importlib.util import find_spec
from typing import Annotated, Any

from typer import Argument, Option

import aioqnn
from aioqnn._prepare.metadata import metadata_of
from aioqnn._serve.access import Access, is_loopback
from aioqnn._serve.limits import MIB, Limits
from aioqnn._serve.models import Catalog, Served
from aioqnn._serve.oip.models import ServedGraph
from aioqnn._tasks.workers import offload
from aioqnn._words import needs_extra
from aioqnn.cli import running, terminal
from aioqnn.cli.parameters import Loading, with_loading
from aioqnn.cli.served import wanted_models
from aioqnn.cli.served_tasks import TASKS, Wanted
from aioqnn.cli.telemetry import exporting

TOKEN_VARIABLE = "AIOQNN_SERVE_TOKEN"


def _for_each(value: str, text: str) -> Any:
    return Option(metavar=f"[MODEL:]{value}", help=text)


@with_loading(without=("dim", "pad", "fallback"))
def serve(
    models: Annotated[
        list[str],
        Argument(metavar="MODEL", help="PATH, served under its stem, or NAME=PATH."),
    ],
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    priority: Annotated[
        list[str] | None, _for_each("PRIORITY", "low, normal, normal_high or high.")
    ] = None,
    dim: Annotated[
        list[str] | None, _for_each("NAME=SIZE", "Fix a free dimension, to one size or several.")
    ] = None,
    pad: Annotated[
        list[str] | None, _for_each("NAME=VALUE", "What to pad an input with, if not 0.")
    ] = None,
    fallback: Annotated[
        list[str] | None, _for_each("cpu|none", "Whether the host runs what the backend cannot.")
    ] = None,
    graph: Annotated[
        list[str] | None, _for_each("NAME", "Which graph, in a model that has several.")
    ] = None,
    task: Annotated[
        list[str] | None, _for_each("TASK", f"{', '.join(TASKS)}. A folder's files usually say.")
    ] = None,
    context_length: Annotated[
        list[str] | None, _for_each("N", "The most tokens in a language model's conversation.")
    ] = None,
    pooling: Annotated[
        list[str] | None, _for_each("mean|cls|...", "For an embedding model that does not say.")
    ] = None,
    cache_memory: Annotated[
        int, Option(min=1, metavar="MIB", help="For each language model's kept conversations.")
    ] = Limits.cache_memory // MIB,
    max_requests: Annotated[
        int, Option(min=1, metavar="N", help="For each model at once. More get a 503.")
    ] = Limits.requests,
    max_body: Annotated[
        int, Option(min=1, max=1 << 20, metavar="MIB", help="The largest request.")
    ] = Limits.body // MIB,
    max_dim: Annotated[
        int, Option(min=1, metavar="N", help="The longest axis that --dim leaves open.")
    ] = Limits.dim,
    allow_origin: Annotated[
        list[str] | None,
        Option(metavar="ORIGIN", help="Let a site's pages in, such as https://app.example.com."),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A DNS name by which clients reach this server."),
    ] = None,
    no_token: Annotated[
        bool, Option("--no-token", help="Start without a token on an address other than loopback.")
    ] = False,
    *,
    loading: Loading,
) -> None:
    """Serve models over HTTP.

    The server speaks the Open Inference Protocol and OpenAI's API.

    An option marked [MODEL:] applies to every model, unless its value starts with one model's name
    and a colon, as in --priority detector:high.

    If AIOQNN_SERVE_TOKEN is set, clients must send it as a bearer token. On an address other than
    loopback, the server starts only with that token or with --no-token.
    """
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise aioqnn.UnsupportedError(needs_extra("serving", "serve"))
    options = {"priority": priority, "dim": dim, "pad": pad, "fallback": fallback, "graph": graph}
    options |= {"task": task, "context-length": context_length, "pooling": pooling}
    wanted = wanted_models(models, loading, options)
    catalog = Catalog(TASKS[one.task].served(one.name, one.arguments["priority"]) for one in wanted)
    connections = max(Limits.connections, 2 * max_requests * len(wanted))
    limits = Limits(
        requests=max_requests,
        body=max_body * MIB,
        dim=max_dim,
        connections=connections,
        cache_memory=cache_memory * MIB,
    )
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token or no_token or is_loopback(host)):
        raise aioqnn.InputError(
            f"whoever can reach {host or 'this machine'} could use these models and read their "
            f"weights. Set {TOKEN_VARIABLE} to a secret that clients must send, or give "
            "--no-token if something else keeps strangers out."
        )
    own_name = [host] if re.fullmatch(r"[\w.-]+", host, re.ASCII) else []
    access = Access(token, allow_origin or (), [*own_name, *(allow_host or ())])

    async def work(traced: bool) -> None:
        sampled = traced and not os.environ.get("AIOQNN_PROFILE")
        # Given to the backend, the compile options are defaults, so an already compiled model does
        # not refuse them.
        async with running.open_backend(
            loading, profile="sampled" if sampled else None, options=loading.compile_options()
        ) as backend:
            routes = app.create_app(backend, catalog, limits, access, traced=traced)
            await server.Server(routes, limits).serve_during(
                listener, lambda: _load(backend, wanted, catalog, limits)
            )

    with exporting(prometheus=True) as traced:
        # Only now, since this imports what reads OTEL_PROPAGATORS, which `exporting` has checked.
        from aioqnn._serve import app, server

        with server.listen(host, port) as listener:
            address, port = listener.getsockname()[:2]
            _tell(f"Listening on http://{f'[{address}]' if ':' in address else address}:{port}")
            running.run(work(traced))


def _tell(line: str) -> None:
    terminal.say(line)
    sys.stdout.flush()  # a supervisor may be waiting for it


async def _load(
    backend: aioqnn.Backend, wanted: list[Wanted], catalog: Catalog, limits: Limits
) -> None:
    for model in wanted:
        name, served = model.name, catalog.find(model.name, Served)
        try:
            with terminal.progress(f"Loading {model.path.name}"):
                opened = await TASKS[model.task].open(backend, model, limits)
                if isinstance(served, ServedGraph):
                    served.properties = await offload(metadata_of, model.path)
                served.loaded(opened)
        except aioqnn.QnnError:
            if len(wanted) > 1:
                hint = (
                    f'{name} did not load. For it alone, put "{name}:" before an option\'s value.'
                )
                terminal.note("note", hint)
            raise
        _tell(f"Ready: {served.route}" + ("" if model.task == "infer" else f' for "{name}"'))
