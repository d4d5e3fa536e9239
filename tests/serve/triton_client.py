"""Run by test_triton.py, in tritonclient's environment, against the model "mixed"."""

import itertools
import sys

import numpy as np
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

TOKEN = {"Authorization": "Bearer sesame"}
X = np.arange(-4, 4, dtype=np.float32).reshape(2, 4)
N = np.array([7, -8, 9], np.int32)


def given(name, array, binary=True):
    tensor = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return tensor.set_data_from_numpy(array, binary)


def infer(inputs=None, model="mixed", **options):
    inputs = inputs or [given("x", X), given("n", N)]
    return client.infer(model, inputs, headers=dict(TOKEN), **options)


def check(result):
    np.testing.assert_allclose(result.as_numpy("y"), np.maximum(X, 0), atol=1e-3)
    np.testing.assert_array_equal(result.as_numpy("twice"), 2 * N, strict=True)


def refused(status, text, function, *arguments, **options):
    try:
        function(*arguments, **options)
    except InferenceServerException as error:
        assert error.status() == str(status) and text in error.message(), error
    else:
        raise AssertionError(f"no {status}: {text}")


def describing():
    assert client.is_server_live() and client.is_server_ready()
    assert "binary_tensor_data" in client.get_server_metadata(TOKEN)["extensions"]
    for version in ("", "1"):
        assert client.is_model_ready("mixed", version, TOKEN)
        assert client.get_model_metadata("mixed", version, TOKEN)["inputs"] == [
            {"name": "x", "datatype": "FP32", "shape": [2, 4]},
            {"name": "n", "datatype": "INT32", "shape": [3]},
        ]
        output = client.get_model_config("mixed", version, TOKEN)["output"][1]
        assert output == {"name": "twice", "data_type": "TYPE_INT32", "dims": [3]}
    assert not client.is_model_ready("other", "", TOKEN)


def inferring():
    for x, n, y in itertools.product((True, False), repeat=3):
        wanted = [triton.InferRequestedOutput("twice", not y), triton.InferRequestedOutput("y", y)]
        result = infer([given("n", N, n), given("x", X, x)], outputs=wanted)
        check(result)
        assert ("data" in result.get_output("y")) != y
    for there, back, binary in itertools.product(*[(None, "gzip", "deflate")] * 2, (True, False)):
        inputs = [given("x", X, binary), given("n", N, binary)]
        options = {"request_compression_algorithm": there, "response_compression_algorithm": back}
        check(infer(inputs, **options))
    result = infer(model_version="1", request_id="né", priority=1, timeout=60_000_000)
    check(result)
    assert result.get_response()["id"] == "né"
    assert infer(outputs=[triton.InferRequestedOutput("y")]).as_numpy("twice") is None


def failing():
    refused(401, "Bearer", client.get_server_metadata)
    refused(404, '"mixed"', infer, model="other")
    refused(404, "version", infer, model_version="2")
    refused(404, "extensions", client.get_model_repository_index, TOKEN)
    refused(400, '"n"', infer, [given("x", X)])
    refused(400, "FP32", infer, [given("x", X.astype(float)), given("n", N)])
    refused(400, "needs shape (2, 4)", infer, [given("x", X[:, :3]), given("n", N)])
    refused(400, '"twice"', infer, outputs=[triton.InferRequestedOutput("z")])
    refused(400, "classification", infer, outputs=[triton.InferRequestedOutput("y", True, 2)])
    refused(504, "microseconds", infer, timeout=1)


def counting():
    for model, version in (("", ""), ("mixed", ""), ("mixed", "1")):
        (totals,) = client.get_inference_statistics(model, version, TOKEN)["model_stats"]
        counts = {name: each["count"] for name, each in totals["inference_stats"].items()}
        wanted = {"success": 28, "fail": 5, "timeout": 1, "cancel": 0, "overload": 0, "queue": 28}
        assert wanted.items() <= counts.items(), counts


if __name__ == "__main__":
    with triton.InferenceServerClient(sys.argv[1]) as client:
        for step in (describing, inferring, failing, counting):
            step()
    print("driven")
