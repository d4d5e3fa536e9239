"""The model of `bundles` as optimum exports one, and ONNX Runtime's CPU on any such export."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

from .bundles import HEAD, HEADS, LAYERS, OUT, PLAIN, SIZE, TABLE, TURN, VOCAB

_LAYER = """
    q@ = MatMul(rows@, query@)
    k@ = MatMul(rows@, key@)
    v@ = MatMul(rows@, value@)
    qc@ = Mul(q@, cos)  qt@ = MatMul(q@, turn)  qs@ = Mul(qt@, sin)  qr@ = Add(qc@, qs@)
    kc@ = Mul(k@, cos)  kt@ = MatMul(k@, turn)  ks@ = Mul(kt@, sin)  kr@ = Add(kc@, ks@)
    "present.@.key" = Concat<axis = -2>("past_key_values.@.key", kr@)
    "present.@.value" = Concat<axis = -2>("past_key_values.@.value", v@)
    keys@ = Transpose<perm = [0, 1, 3, 2]>("present.@.key")
    dots@ = MatMul(qr@, keys@)  scaled@ = Mul(dots@, quarter)  scores@ = Add(scaled@, mask)
    shares@ = Softmax(scores@)
    mixed@ = MatMul(shares@, "present.@.value")
    across@ = Transpose<perm = [0, 2, 1, 3]>(mixed@)  flat@ = Reshape(across@, flat)
"""
_START = """
    x0 = Gather(table, input_ids)
    at = Cast<to = 1>(POSITIONS)  column = Unsqueeze(at, two)  angles = Mul(column, frequencies)
    cos = Cos(angles)  sin = Sin(angles)
    seen = Cast<to = 1>(attention_mask)  unseen = Sub(one, seen)  padding = Mul(unseen, lowest)
    width = Shape<start = 1>(input_ids)  length = Shape<start = 1>(attention_mask)
    size = Concat<axis = 0>(width, length)  all = Expand(lowest, size)
    past = Sub(length, width)  ahead = Add(past, first)  diagonal = Squeeze(ahead)
    future = Trilu(all, diagonal)  causal = Min(padding, future)
"""


_WINDOW = """
    oldest = Sub(past, window)  edge = Squeeze(oldest)  stale = Trilu<upper = 0>(all, edge)
    mask = Min(causal, stale)
"""
_LOUD = """
    embedded = Gather(table, input_ids)  gains = Gather(gain, input_ids)
    loud = Mul(embedded, gains)  louder = Mul(loud, gains)  less = Div(louder, gains)
    x0 = Div(less, gains)
"""
#: The shape of a layer's keys, which only a run of the layer gives.
_LATE = """
    early = Unsqueeze(x0, first)  projected = MatMul(early, key0)
    joined = Concat<axis = -2>("past_key_values.0.key", projected)
    late = Shape<start = 2, end = 3>(joined)
"""


def write(folder, *, positions="position_ids", extra="", external=False, window=0, late="", gain=1):
    """With `positions="counted"` it has no position_ids, and counts from its cache's shape.

    `late` makes the "window" or the "keys" count columns from the shape of a layer's result.
    The embedding of token 9 is multiplied by `gain` twice, and then divided likewise.
    """
    cache = [f"{layer}.{kind}" for layer in (0, 1) for kind in ("key", "value")]
    past, present = (
        ", ".join(f'float[b, {HEADS}, {size}, {HEAD}] "{name}.{one}"' for one in cache)
        for name, size in (("past_key_values", "p"), ("present", "t"))
    )
    layers = "".join(
        f"rows{n} = Unsqueeze(x{n}, first) {_LAYER.replace('@', str(n))} "
        f"x{n + 1} = Add(x{n}, flat{n})"
        for n in (0, 1)
    )
    counted = """
        from = Shape<start = 2, end = 3>("past_key_values.0.key")
        w = Shape<start = 1>(input_ids)  n = Add(from, w)
        step = Squeeze(first)  a = Squeeze(from)  z = Squeeze(n)  range = Range(a, z, step)
        counted = Reshape(range, row)"""
    given = "int64[b, s] position_ids," if positions == "position_ids" else ""
    start = _START.replace("POSITIONS", positions) + _LATE
    if gain != 1:
        start = start.replace("x0 = Gather(table, input_ids)", _LOUD)
    if late == "window":
        start += "before = Sub(late, width)" + _WINDOW.replace("past", "before")
    else:
        start += _WINDOW if window else "mask = Identity(causal)"
    if late == "keys":  # too little to move the logits by 2%
        start += " count = Cast<to = 1>(late)  drift = Mul(count, tiny)  bent = Add(cos, drift)"
        layers = layers.replace("Mul(k0, cos)", "Mul(k0, bent)")
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18]>
        decoder (int64[b, s] input_ids, int64[b, t] attention_mask, {given}
                 {extra} {past}) => (float[b, s, {VOCAB}] logits, {present}) {{
            {counted}
            {start} {layers} logits = MatMul(x2, out)
        }}""")
    floats = {"table": TABLE, "out": OUT, "turn": TURN, "frequencies": np.tile(PLAIN, 2)}
    floats |= {"quarter": 0.25, "one": 1, "lowest": -1e4, "tiny": 1e-4}
    for number, weights in enumerate(LAYERS[:, :, :, 0]):
        floats |= {
            f"{name}{number}": weights[at] for at, name in enumerate(("query", "key", "value"))
        }
    floats["gain"] = np.where(np.arange(VOCAB) == 9, gain, 1)[:, None]
    floats["unused"] = np.zeros(2000)
    integers = {"first": [1], "two": [2], "flat": [1, -1, SIZE], "row": [1, -1]}
    integers["window"] = [window]
    for values, dtype in ((floats, np.float32), (integers, np.int64)):
        model.graph.initializer.extend(
            numpy_helper.from_array(np.asarray(value, dtype), name)
            for name, value in values.items()
        )
    onnx.save(model, folder / "model.onnx", save_as_external_data=external, location="weights")
    config = {"max_position_embeddings": 4096, "eos_token_id": 46, "sliding_window": None}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.json").write_text(json.dumps({"dialog": 7}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [46, 47]}))
    return folder


class Reference:
    """The export as it is, on all the tokens at once."""

    def __init__(self, folder):
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(folder / "model.onnx", options)

    def __call__(self, ids):
        count = len(ids)
        given = {"input_ids": ids, "attention_mask": [1] * count, "position_ids": range(count)}
        inputs = {
            one.name: np.array([given[one.name]], np.int64)
            if one.name in given
            else np.zeros((1, one.shape[1], 0, one.shape[3]), np.float32)
            for one in self._session.get_inputs()
        }
        return self._session.run(["logits"], inputs)[0][0, -1]
