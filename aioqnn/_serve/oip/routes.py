"""The Open Inference Protocol's routes, under /v2: inference, health, metadata, statistics."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import aioqnn

from ..._dispatch.history import ModelLog
from ...backend import engine_of
from ..endpoint import Site
from ..models import OUTCOMES, Served
from ..refusal import Refusal
from ..responses import json_response
from .inference import Inference
from .models import ServedGraph, find
from .protocol import LIVE, READY, VERSION

_EXTENSIONS = ["binary_tensor_data", "model_configuration", "schedule_policy", "statistics"]
_MODEL = "/v2/models/{name}", "/v2/models/{name}/versions/{version}"


def routes(site: Site) -> list[Route]:
    def statistics(models: Iterable[Served[Any]]) -> object:
        return {
            "model_stats": [_statistics(model, site) for model in models],
            "backend": dataclasses.asdict(site.backend.statistics()),
        }

    def get(path: str, describe: Callable[..., object], kind: type[Served[Any]] = Served) -> Route:
        """Make a GET route at `path`, which answers with the result of `describe` as JSON.

        If the path names a model, that model must be an instance of `kind`, and is passed to
        `describe`. Otherwise `describe` gets no argument.
        """

        async def endpoint(request: Request) -> Response:
            named = request.path_params
            return json_response(describe(*([find(site.catalog, kind, **named)] if named else [])))

        return Route(path, endpoint)

    server = {"name": "aioqnn", "version": aioqnn.__version__, "extensions": _EXTENSIONS}
    found = [
        *(Route(f"{path}/infer", Inference(site), methods=["POST"]) for path in _MODEL),
        get("/v2", lambda: server),
        get(LIVE, lambda: {"live": True}),
        get(READY, lambda: _ready(site.catalog)),
        get("/v2/models/stats", lambda: statistics(site.catalog)),
    ]
    for path in _MODEL:
        found += (
            get(path, ServedGraph.metadata, ServedGraph),
            get(f"{path}/config", ServedGraph.config, ServedGraph),
            get(f"{path}/ready", lambda model: {"name": model.name} | _ready([model])),
            get(f"{path}/stats", lambda model: statistics([model])),
        )
    return found


def _ready(models: Iterable[Served[Any]]) -> dict[str, object]:
    if not all(model.is_ready for model in models):
        # The protocol reports "not ready" with a 4xx status.
        raise Refusal("not ready: a model is still loading, or was lost with the NPU.")
    return {"ready": True}


def _statistics(model: Served[Any], site: Site) -> dict[str, Any]:
    """A served `model`'s request counts and timings, as JSON in the form of Triton's statistics.

    They are totals since the server started. The times in the queue and on the device come from the
    backend in `site`. Entries that do not apply here are empty or zero, because Triton's
    perf_analyzer expects them all.
    """
    log = engine_of(site.backend).dispatcher.history.models.get(model.name) or ModelLog("")
    calls, nothing = log.completed, {"count": 0, "ns": 0}
    stages = {
        "queue": {"count": calls, "ns": log.waited},
        "compute_input": {"count": calls, "ns": model.parsing},
        "compute_infer": {"count": calls, "ns": log.ran},
        "compute_output": {"count": calls, "ns": model.answering},
        "cache_hit": nothing,
        "cache_miss": nothing,
    }
    return {
        "name": model.name,
        "version": VERSION,
        "last_inference": int(model.last_request * 1000),
        "inference_count": model.counts["success"],
        "execution_count": model.counts["success"],
        "in_flight": model.in_flight,
        "inference_stats": {
            outcome: {"count": model.counts[outcome], "ns": model.nanoseconds[outcome]}
            for outcome in OUTCOMES
        }
        | stages,
        "batch_stats": [],
        "memory_usage": [],
    }
