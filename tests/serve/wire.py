"""A client's half of the protocol, written from its specification, for tests and benchmarks."""

import json

import numpy as np

LENGTH = "Inference-Header-Content-Length"
DATATYPES = {
    "BOOL": "?",
    **{f"INT{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": f"<f{size}" for size in (2, 4, 8)},
}


def request(inputs, *, binary=True, **parameters):
    """The `content` and `headers` of a request. Its outputs come back as its inputs went."""
    entries = [
        {
            "name": name,
            "datatype": next(word for word, code in DATATYPES.items() if array.dtype == code),
            "shape": array.shape,
        }
        | (
            {"parameters": {"binary_data_size": array.nbytes}}
            if binary
            else {"data": np.atleast_1d(array).tolist()}
        )
        for name, array in inputs.items()
    ]
    parameters["binary_data_output"] = binary
    text = json.dumps({"inputs": entries, "parameters": parameters}).encode()
    if not binary:
        return {"content": text, "headers": {}}
    content = b"".join([text, *(array.tobytes() for array in inputs.values())])
    return {"content": content, "headers": {LENGTH: str(len(text))}}


def outputs(response):
    assert response.status_code == 200, response.text
    return arrays(response.content, response.headers.get(LENGTH))


def arrays(content, json_length):
    found, start = {}, int(json_length or len(content))
    for entry in json.loads(content[:start])["outputs"]:
        dtype = DATATYPES[entry["datatype"]]
        if "data" in entry:
            array = np.array(entry["data"], dtype)
        else:
            end = start + entry["parameters"]["binary_data_size"]
            array, start = np.frombuffer(content[start:end], dtype), end
        found[entry["name"]] = array.reshape(entry["shape"])
    assert start == len(content)
    return found
