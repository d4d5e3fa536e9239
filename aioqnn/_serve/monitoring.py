"""The routes for watching a server: /metrics for Prometheus, and /activity for ``aioqnn top``."""

from collections import defaultdict
from time import perf_counter_ns
from typing import Any

import numpy as np
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from .._dispatch.history import KEPT_CALLS, CallLog
from .._tasks.workers import compute
from ..backend import Backend, engine_of
from .endpoint import Site
from .refusal import Refusal
from .responses import json_response

#: Nanoseconds. The figures of /activity are for this much of the past.
_WINDOW = 10 * 10**9


def routes(site: Site) -> list[Route]:
    started = perf_counter_ns()

    async def activity(_: Request) -> Response:
        return json_response(_activity(site.backend, started))

    return [Route("/metrics", _metrics), Route("/activity", activity)]


async def _metrics(_: Request) -> Response:
    """Answer GET /metrics with the current metrics, in Prometheus's text format.

    They come from OpenTelemetry's Prometheus exporter, which ``aioqnn serve`` sets up.
    """
    try:
        import prometheus_client
    except ImportError:
        raise Refusal("the server lacks the 'serve' extra's Prometheus exporter.", 501) from None
    text = await compute(prometheus_client.generate_latest)
    return Response(text, media_type="text/plain; version=0.0.4")


def _activity(backend: Backend, started: int) -> dict[str, Any]:
    """The JSON of GET /activity: how busy each model on `backend` was in the last 10 seconds.

    For each model it has the rate and latency of successful calls, the queue, the share of the
    device, the mean time on the host and the timeouts. It also names the backend and its
    performance mode. `started` is when the server started, by `perf_counter_ns`. The period is
    shorter if the server is younger than that, or if the history of calls no longer reaches so far
    back.
    """
    dispatcher, now = engine_of(backend).dispatcher, perf_counter_ns()
    history, running = dispatcher.history, dispatcher.running()
    since = max(now - _WINDOW, started)
    if len(history.calls) >= KEPT_CALLS:  # older calls are forgotten, so the window is shorter
        since = max(since, history.calls[0].queued)
    length = max(now - since, 1)
    recent: dict[str, list[CallLog]] = defaultdict(list)
    for log in history.calls:
        if log.outcome and (log.ended or now) >= since:
            recent[log.model.name].append(log)

    models = {}
    for name, totals in backend.statistics().models.items():
        model, logs = history.models[name], recent[name]
        latencies = [(log.ended - log.queued) / 1e9 for log in logs if log.outcome == "ok"]
        p50, p99 = np.percentile(latencies, (50, 99)).tolist() if latencies else (None, None)
        starts = [start for log, start in running.items() if log.model is model]
        busy_since = max(min(starts, default=now), since)
        models[name] = {
            "calls_per_second": len(latencies) / length * 1e9,
            "p50": p50,
            "p99": p99,
            "waiting": totals.waiting,
            "running": totals.running,
            "device_share": (model.busy_between(since, busy_since) + now - busy_since) / length,
            "host_time": sum(log.on_host for log in logs) / len(logs) / 1e9 if logs else None,
            "recent_timeouts": sum(log.outcome == "timeout" for log in logs),
            "timeouts": totals.timed_out,
        }
    info = backend.info
    return {
        "backend": info.name,
        "emulated": info.emulated,
        "performance": backend.device.performance_mode,
        "seconds": length / 1e9,
        "models": models,
    }
