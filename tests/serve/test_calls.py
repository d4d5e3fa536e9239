"""What becomes of a request's call: order, hang-ups, overload, failures and draining."""

import asyncio

import numpy as np

from tests.conformance import RESTART, RESTART_FAILED, until
from tests.serve import wire


def post(client, model, tag, **parameters):
    request = wire.request({"x": np.full((8, 8), tag, np.float32)}, **parameters)
    return asyncio.create_task(client.post(f"/v2/models/{model}/infer", **request))


async def counts(client, model):
    (totals,) = (await client.get(f"/v2/models/{model}/stats")).json()["model_stats"]
    outcomes = "success", "fail", "cancel", "timeout", "overload"
    return {name: count for name in outcomes if (count := totals["inference_stats"][name]["count"])}


async def statuses(client, *paths):
    return [(await client.get(f"/v2/{path}")).status_code for path in paths]


async def test_a_hang_up_cancels_its_call_and_no_other(serve, conformance, matmul):
    client = await serve()
    conformance.hold("execute")
    running = post(client, "bulk", 1)
    await conformance.held("execute")
    waiting = post(client, "bulk", 2)
    await until(lambda: client.statistics().waiting == 1)
    other = post(client, "urgent", 3)
    await conformance.held("execute", 2)

    waiting.cancel()
    await until(lambda: client.statistics().cancelled == 1)
    running.cancel()
    await until(lambda: [call.tag for call in conformance.holding()] == [3])
    conformance.resume()
    expected = np.full((8, 8), 3) @ matmul.weights["w"]
    np.testing.assert_allclose(wire.outputs(await other)["y"], expected, atol=1e-3)
    assert conformance.executed() == [1, 3]
    assert await counts(client, "bulk") == {"cancel": 2}


async def test_overload_is_503_for_that_model_alone(serve, conformance):
    client = await serve(requests=2)
    conformance.hold("execute", count=1)
    admitted = [post(client, "bulk", tag) for tag in (1, 2)]
    await until(lambda: client.statistics().waiting == 1 and conformance.holding())
    refused = await post(client, "bulk", 3)
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
    assert (await post(client, "urgent", 4)).status_code == 200

    conformance.resume()
    assert [response.status_code for response in await asyncio.gather(*admitted)] == [200, 200]
    assert (await post(client, "bulk", 5)).status_code == 200
    assert await counts(client, "bulk") == {"success": 3, "overload": 1}


async def test_priority_1_is_the_highest_and_0_the_models_own(serve, conformance):
    client = await serve()
    conformance.hold("execute", count=1)
    calls = [post(client, "bulk", 1)]
    await conformance.held("execute")
    calls += (post(client, "bulk", 10 + level, priority=level) for level in (9, 0, 2, 1))
    await until(lambda: client.statistics().waiting == 4)
    conformance.resume()
    await asyncio.gather(*calls)
    assert conformance.executed() == [1, 11, 12, 10, 19]


async def test_a_timeout_stops_a_call_on_the_device(serve, conformance):
    client = await serve()
    conformance.hold("execute")
    assert (await post(client, "bulk", 1, timeout=50_000)).status_code == 504
    await until(lambda: not client.statistics().running)


async def test_ready_means_loaded_and_not_lost(serve, conformance):
    client = await serve(loads=False)
    paths = "health/live", "health/ready", "models/urgent/ready", "models/urgent"
    assert await statuses(client, *paths) == [200, 400, 400, 503]
    assert (await post(client, "bulk", 1)).status_code == 503
    await client.load()

    conformance.fail("execute", RESTART, count=2)  # one more than a call outlives
    assert (await post(client, "bulk", 1)).status_code == 503
    assert await statuses(client, *paths) == [200, 200, 200, 200]
    assert (await post(client, "bulk", 1)).status_code == 200

    conformance.fail("execute", RESTART_FAILED)
    assert (await post(client, "bulk", 1)).status_code == 503
    assert await statuses(client, *paths) == [200, 400, 400, 503]


async def test_a_failure_goes_to_the_log_and_not_to_the_client(serve, conformance, caplog):
    client = await serve()
    conformance.fail("execute", 1003)
    response = await post(client, "bulk", 1)
    assert response.status_code == 500
    assert response.json() == {"error": "the server failed, and its log says why."}
    assert "a call to bulk failed" in caplog.text


async def test_an_unforeseen_error_is_counted_and_shows_no_path(serve, monkeypatch, caplog):
    def fail(*_):
        raise OSError("/some/path")

    client = await serve()
    monkeypatch.setattr("aioqnn._serve.oip.answers.answer_to", fail)
    response = await post(client, "bulk", 1)
    assert response.status_code == 500 and "/some/path" not in response.text
    assert await counts(client, "bulk") == {"fail": 1}
    assert "Traceback" in caplog.text


async def test_draining_finishes_the_calls_that_are_in(serve, conformance):
    client = await serve()
    conformance.hold("execute")
    call = post(client, "bulk", 1)
    await conformance.held("execute")
    client.server.handle_exit(15, None)
    await until(lambda: client.listener.fileno() == -1)
    conformance.resume()
    assert (await call).status_code == 200
