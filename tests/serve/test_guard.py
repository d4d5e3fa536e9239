"""Web pages and foreign hosts."""

import asyncio

import numpy as np
import pytest

import aioqnn
from aioqnn._serve.access import Access
from tests.serve import wire
from tests.support.browser import browser_page

INFER = "/v2/models/bulk/infer"
SITE = "https://app.example.com"


@pytest.mark.parametrize(
    "foreign", [{"Origin": SITE}, {"Origin": "null"}, {"Host": "app.example.com:8000"}]
)
async def test_every_route_refuses_what_is_foreign(serve, conformance, foreign):
    client = await serve()
    request = wire.request({"x": np.eye(8, dtype=np.float32)})
    for method, path in (
        ("POST", INFER),
        ("POST", "/v2/models/bulk/versions/1/infer"),
        ("OPTIONS", INFER),
        ("GET", "/v2/models/bulk"),
        ("GET", "/v2/health/live"),
        ("GET", "/no/such/route"),
    ):
        headers = request["headers"] | foreign
        response = await client.request(method, path, content=request["content"], headers=headers)
        assert response.status_code == 403, path
        assert f"--allow-{next(iter(foreign)).lower()}" in response.json()["error"]
        assert "Access-Control-Allow-Origin" not in response.headers
    assert conformance.executed() == []


def test_hosts():
    access = Access(hosts=["NPU.example.com:8000", "*.fleet.example", "2606:4700::1"])
    allowed = """localhost:8000 LOCALHOST. 127.0.0.1:1 [::1]:8000 devices my_service:80 0.0.0.0
        192.168.1.5 100.64.0.1 board.local host.docker.internal a.localhost npu.example.com:443
        a.fleet.example [2606:4700::1]:80"""
    foreign = """example.com localhost.example.com 127.0.0.1.example.com 8.8.8.8 com. a.local.com
        [2606:4700::2] xnpu.example.com npuxexample.com fleet.example a.com:80@localhost a.com/"""
    assert [host for host in allowed.split() if not access.allows_host(host)] == []
    assert [host for host in foreign.split() if access.allows_host(host)] == []
    assert access.allows_host("8.8.8.8:80", own_address="8.8.8.8")
    assert Access(hosts=["*"]).allows_host("example.com")


def test_origins():
    typed = ["https://App.example.com:443/", "https://*.team.example", "chrome-extension://*"]
    access = Access(origins=typed)
    allowed = f"""{SITE} https://a.team.example chrome-extension://abc http://localhost:3000
        http://127.0.0.1 https://[::1]:8 http://tauri.localhost app://. file:// tauri://localhost"""
    foreign = f"""null http://app.example.com {SITE}:8443 {SITE}.other.example http://intranet
        http://192.168.1.5 http://localhost.example.com https://team.example moz-extension://a
        https://a.team.example.com http://board.local"""
    assert [origin for origin in allowed.split() if not access.allows_origin(origin)] == []
    assert [origin for origin in foreign.split() if access.allows_origin(origin)] == []
    assert not Access().allows_origin("")
    assert Access(origins=["*"]).allows_origin("null")


@pytest.mark.parametrize(
    "typed",
    [
        {"origins": ["example.com"]},
        {"origins": [f"{SITE}/page"]},
        {"hosts": [SITE]},
        {"hosts": [""]},
    ],
)
def test_a_rule_that_could_match_nothing_is_refused(typed):
    with pytest.raises(aioqnn.InputError, match="as in "):
        Access(**typed)


FETCH = """async ([url, body, headers]) => {
    try {
        const response = await fetch(url, {method: "POST", body: new Uint8Array(body), headers});
        const bytes = [...new Uint8Array(await response.arrayBuffer())];
        return [response.status, bytes, response.headers.get("Inference-Header-Content-Length")];
    } catch (error) {
        return [error.name];
    }
}"""


async def test_an_allowed_page_can_infer_from_a_browser_and_no_other(serve, matmul, conformance):
    client = await serve(token="sesame", origins=["http://app.example"])
    request = wire.request({"x": np.eye(8, dtype=np.float32)})
    headers = request["headers"] | {"Authorization": "Bearer sesame"}

    def browse():
        # The pages are the server's own refusals, under names that the browser resolves to it.
        rules = f"--host-resolver-rules=MAP *.example 127.0.0.1:{client.port}"
        with browser_page(arguments=[rules]) as page:
            for site, sent in ("app", headers), ("app", request["headers"]), ("other", headers):
                assert page.goto(f"http://{site}.example/v2").status == 403
                yield page.evaluate(FETCH, [client.url + INFER, list(request["content"]), sent])

    (status, content, length), tokenless, other = await asyncio.to_thread(list, browse())
    assert (status, tokenless[0], other) == (200, 401, ["TypeError"])
    y = wire.arrays(bytes(content), length)["y"]
    np.testing.assert_allclose(y, matmul.weights["w"], atol=1e-3)
    assert len(conformance.executed()) == 1
