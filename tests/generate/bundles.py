"""A small random language model as a bundle for Genie, and the same model in NumPy.

Its three parts are the embedding and a layer, another layer, and the head. It has no norms and no
feed-forward blocks: what the tests exercise is the cache, the mask and the positions.
"""

import json

import numpy as np

import aioqnn
from aioqnn import Quantization

VOCAB, HEADS, HEAD = 48, 2, 8
SIZE, PAIRS, THETA = HEADS * HEAD, HEAD // 2, 100
HIDDEN, CACHE = Quantization(1 / 1024, 32768), Quantization(1 / 16, 128)
MASK, ANGLE = Quantization(50 / 65535, 65535), Quantization(1 / 16384, 32768)

_random = np.random.default_rng(3)
TABLE = _random.normal(size=(VOCAB, SIZE)).astype(np.float32)
#: By layer: query, key and value for each head. Then the head's.
LAYERS = _random.normal(0, 0.3, (2, 3, HEADS, 1, SIZE, HEAD)).astype(np.float32)
OUT = _random.normal(0, 0.5, (SIZE, VOCAB)).astype(np.float32)
TURN = np.kron([[0, 1], [-1, 0]], np.eye(PAIRS)).astype(np.float32)  # (a, b) to (-b, a)
PLAIN = THETA ** (-np.arange(PAIRS) / PAIRS)
#: A chat template in which each turn's prompt starts with the last turn's prompt and reply.
TEMPLATE = (
    "t3 t9 {% for one in messages %}{{ one.content }} "
    "{% if one.role == 'user' %}t8 {% endif %}{% endfor %}"
)


def reference(ids, frequencies=PLAIN, gain=1):
    """The logits after the last id, with no cache."""
    x = TABLE[ids]
    angles = np.tile(np.outer(np.arange(len(ids)), frequencies), 2)
    for weights in LAYERS[:, :, :, 0]:
        q, k, v = x @ weights
        q, k = ((one * np.cos(angles) + one @ TURN * np.sin(angles)) * gain for one in (q, k))
        scores = q @ k.swapaxes(1, 2) / 4 + np.where(np.tri(len(ids)), 0, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        x = x + (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(-1, SIZE)
    return x[-1] @ OUT


def greedy(prompt, count):
    """The likeliest `count` words after a prompt of words such as "t3 t9"."""
    ids = [int(word[1:]) for word in prompt.split()]
    for _ in range(count):
        ids.append(int(reference(ids).argmax()))
    return " ".join(f"t{token}" for token in ids[-count:])


class _Part:
    def __init__(self, context, name):
        self.name, self.builder, self.count = name, context.builder(name), 0

    def op(self, op_type, shape, *inputs, **params):
        inputs = [
            self.builder.constant(self._fresh(), one) if isinstance(one, np.ndarray) else one
            for one in inputs
        ]
        result = self.builder.tensor(self._fresh(), shape, np.float32)
        self.builder.node(op_type, inputs, result, params=params)
        return result

    def _fresh(self):
        self.count += 1
        return f"{self.name}_{self.count}"

    def take(self, name, shape, codes, dtype=np.uint16):
        given = self.builder.input(name, shape, dtype, quantization=codes)
        return self.op("Dequantize", shape, given)

    def give(self, name, value, codes, dtype=np.uint16):
        result = self.builder.output(name, value.shape, dtype, quantization=codes)
        self.builder.node("Quantize", value, result)

    def layer(self, number, x, width, length):
        each, op = (HEADS, 1, width, HEAD), self.op
        cos, sin = (
            op("Concat", (1, 1, width, HEAD), half, half, axis=3)
            for half in (
                self.take(f"position_ids_{name}", (1, 1, width, PAIRS), ANGLE)
                for name in ("cos", "sin")
            )
        )
        rows = op("Reshape", (1, 1, width, SIZE), x)
        rows = op("Concat", (HEADS, 1, width, SIZE), *[rows] * HEADS, axis=0)
        q, k, v = (op("MatMul", each, rows, weights) for weights in LAYERS[number])

        def turned(one):
            across = op("ElementWiseMultiply", each, op("MatMul", each, one, TURN), sin)
            return op("ElementWiseAdd", each, op("ElementWiseMultiply", each, one, cos), across)

        q = op("ElementWiseMultiply", each, turned(q), np.float32([0.25]))
        k = op("Transpose", (HEADS, 1, HEAD, width), turned(k), perm=[0, 1, 3, 2])
        whole = {}
        for kind, new, axis in (("key", k, 3), ("value", v, 2)):
            name, shape = f"past_{kind}_{number}", list(new.shape)
            self.give(f"{name}_out", new, CACHE, np.uint8)
            shape[axis] = length - width
            past = self.take(f"{name}_in", tuple(shape), CACHE, np.uint8)
            shape[axis] = length
            whole[kind] = op("Concat", tuple(shape), past, new, axis=axis)
        wide = HEADS, 1, width, length
        mask = self.take("attention_mask", (1, 1, width, length), MASK)
        scores = op("ElementWiseAdd", wide, op("MatMul", wide, q, whole["key"]), mask)
        mixed = op("MatMul", each, op("Softmax", wide, scores), whole["value"])
        mixed = op("Transpose", (1, width, HEADS, HEAD), mixed, perm=[1, 2, 0, 3])
        return op("ElementWiseAdd", x.shape, x, op("Reshape", x.shape, mixed))


class OtherPart(_Part):
    """Its edges are float16, and it has its own name for the hidden state that it takes."""

    def take(self, name, shape, codes, dtype=None):
        given = self.builder.input(name.replace("hidden", "_model_layers"), shape, np.float16)
        return self.op("Cast", shape, given)

    def give(self, name, value, codes, dtype=None):
        self.builder.node("Cast", value, self.builder.output(name, value.shape, np.float16))


async def compose(context, number, width, length, embeddings=False, extra=None, make=_Part):
    kind = "token" if width == 1 else "prompt"
    part = make(context, f"{kind}_ar{width}_cl{length}_{number}_of_3")
    shape = 1, width, SIZE
    if number > 1:
        x = part.take(f"hidden_{number - 1}", shape, HIDDEN)
    elif embeddings:
        x = part.take("inputs_embeds", shape, HIDDEN)
    else:
        x = part.op(
            "Gather",
            shape,
            TABLE,
            part.builder.input("input_ids", shape[:2], np.int32),
            axis=np.int32(0),
        )
    if number == 2 and extra:
        x = part.op("ElementWiseAdd", shape, x, part.take(extra, shape, HIDDEN))
    if number < 3:
        part.give(f"hidden_{number}", part.layer(number - 1, x, width, length), HIDDEN)
    else:
        part.give("logits", part.op("MatMul", (1, width, VOCAB), x, OUT), HIDDEN)
    await part.builder.finalize()


async def write(folder, widths=(4, 1), lengths=(32,), *, embeddings=False, extra=None):
    """Each binary holds one part, at every width and length."""
    async with aioqnn.Backend() as backend:
        for number in (1, 2, 3):
            context = await backend.create_context()
            for length in lengths:
                for width in widths:
                    await compose(context, number, width, length, embeddings, extra)
            await context.save(folder / f"part_{number}_of_3.bin")
    words = {f"t{number}": number for number in range(VOCAB)}
    tokenizer = {
        "version": "1.0",
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "t0"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    configure(folder, max(lengths))
    return folder


def configure(folder, size=32, *, scaling=None, eos=(VOCAB - 1,), **changes):
    """Write its configuration. `changes` go into the dialog."""
    htp = {"use-mmap": False, "spill-fill-bufsize": 0, "mmap-budget": 0, "poll": False}
    htp |= {"cpu-mask": "0x0", "kv-dim": HEAD, "allow-async-init": False}
    positions = {"type": "rope", "rope-dim": PAIRS, "rope-theta": THETA}
    binaries = [str(folder / f"part_{number}_of_3.bin") for number in (1, 2, 3)]
    one = {"version": 1}
    dialog = one | {
        "type": "basic",
        "context": one | {"size": size, "n-vocab": VOCAB, "bos-token": -1, "eos-token": [*eos]},
        "sampler": one | {"seed": 1, "temp": 1.0, "top-k": 1, "top-p": 1.0},
        "tokenizer": one | {"path": str(folder / "tokenizer.json")},
        "engine": {
            **one,
            "n-threads": 0,
            "backend": one | {"type": "QnnHtp", "QnnHtp": one | htp},
            "model": {
                **one,
                "type": "binary",
                "binary": one | {"ctx-bins": binaries},
                "positional-encoding": positions | ({"rope-scaling": scaling} if scaling else {}),
            },
        },
    }
    (folder / "genie_config.json").write_text(json.dumps({"dialog": dialog | changes}))
    return folder
