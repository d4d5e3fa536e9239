"""Real receivers of telemetry, on loopback: a Jaeger, and a minimal OTLP/HTTP collector."""

import gzip
import http.server
import json
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tests.support import needs

_TCP_FLAGS = (
    "admin.http.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "collector.zipkin.host-port",
    "http-server.host-port",
    "query.grpc-server.host-port",
    "query.http-server.host-port",
)
_UDP_FLAGS = tuple(
    f"processor.{name}.server-host-port"
    for name in ("jaeger-binary", "jaeger-compact", "zipkin-compact")
)
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _poll(url, is_ready, seconds=30):
    deadline = time.monotonic() + seconds
    while True:
        try:
            with _direct.open(url, timeout=5) as response:
                last = json.load(response)
            if is_ready(last):
                return last
        except OSError as error:
            last = error
        assert time.monotonic() < deadline, f"{url} last gave {str(last)[:500]}"
        time.sleep(0.05)


@dataclass
class Jaeger:
    url: str  # of its API and its pages
    zipkin_url: str  # conda-forge's Jaeger is older than OTLP, and takes spans here

    def trace(self, trace_id, spans):
        """A trace as Jaeger's API gives it, once it has that many spans."""
        url = f"{self.url}/api/traces/{trace_id:032x}"
        return _poll(url, lambda found: len(found["data"][0]["spans"]) >= spans)["data"][0]

    def exporter(self):
        from opentelemetry.exporter.zipkin.json import ZipkinExporter

        return ZipkinExporter(endpoint=self.zipkin_url, max_tag_value_length=1024)


@contextmanager
def running_jaeger(folder):
    program = needs.program("jaeger-all-in-one", "install it from conda-forge")
    addresses = {}
    with ExitStack() as held:
        for flag in (*_TCP_FLAGS, *_UDP_FLAGS):
            kind = socket.SOCK_STREAM if flag in _TCP_FLAGS else socket.SOCK_DGRAM
            probe = held.enter_context(socket.socket(type=kind))
            probe.bind(("127.0.0.1", 0))
            addresses[flag] = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = [f"--{flag}={address}" for flag, address in addresses.items()]
    with (
        Path(folder, "jaeger.log").open("wb") as log,
        subprocess.Popen(
            [program, *flags],
            stdout=log,
            stderr=log,
            env={"JAEGER_DISABLED": "true"},  # or it sends traces of itself to a fixed port
        ) as process,
    ):
        try:
            _poll(
                f"http://{addresses['admin.http.host-port']}/",
                lambda health: health["status"] == "Server available",
            )
            yield Jaeger(
                f"http://{addresses['query.http-server.host-port']}",
                f"http://{addresses['collector.zipkin.host-port']}/api/v2/spans",
            )
        finally:
            process.kill()


@dataclass
class Receiver:
    url: str = ""  # for OTEL_EXPORTER_OTLP_ENDPOINT
    spans: list = field(default_factory=list)  # as protobuf messages
    metrics: list = field(default_factory=list)


def attributes(message):
    """The attributes of a span or a data point that came by OTLP, as a dict."""
    return {
        pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in message.attributes
    }


@contextmanager
def otlp_receiver():
    from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2

    receiver = Receiver()
    signals = {
        "/v1/traces": (trace_service_pb2.ExportTraceServiceRequest, "spans"),
        "/v1/metrics": (metrics_service_pb2.ExportMetricsServiceRequest, "metrics"),
    }

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.headers["Content-Encoding"] == "gzip":
                body = gzip.decompress(body)
            request, kind = signals[self.path]
            for resource in getattr(request.FromString(body), f"resource_{kind}"):
                for scope in getattr(resource, f"scope_{kind}"):
                    getattr(receiver, kind).extend(getattr(scope, kind))
            self.send_response(200)
            self.send_header("Content-Type", "application/x-protobuf")
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        receiver.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield receiver
        finally:
            server.shutdown()
            thread.join()
