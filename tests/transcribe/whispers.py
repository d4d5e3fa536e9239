"""A tiny random Whisper, as optimum exports one and as AI Hub compiles one, and its reference.

Its window is 2 seconds. The reference runs the export's decoder without a cache on ONNX Runtime's
CPU, on every token each time.
"""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import aioqnn

MELS, FRAMES, STATES, LENGTH = 80, 200, 100, 12
LAYERS, HEADS, HEAD, SIZE = (0, 1), 2, 8, 16
END, START, ENGLISH, SPANISH, TRANSLATE, TRANSCRIBE, PREVIOUS, NO_SPEECH, NO_TIMES = range(40, 49)
TIME, VOCAB, SUPPRESSED = 49, 150, [3, 7]
WORDS = [f" {'bdfgklmn'[n % 8]}{'aeiou'[n % 5]}{'prstvwz'[n % 7]}" for n in range(END)]


def _weights():
    random = np.random.default_rng(7)
    shapes = {"stem": (2 * MELS, SIZE), "head": (SIZE, VOCAB)}
    shapes |= {
        f"{kind}{n}": (SIZE, SIZE) for n in LAYERS for kind in ("q", "k", "v", "xq", "xk", "xv")
    }
    floats = {name: random.normal(0, one[0] ** -0.5, one) for name, one in shapes.items()}
    floats["head"] *= 6  # so that it is sure of its words
    floats["tokens"] = random.normal(0, 1, (VOCAB, SIZE))
    floats["decoder.embed_positions.weight"] = random.normal(0, 1, (LENGTH, SIZE))
    # Early times are likelier than late ones, which leaves room for several phrases.
    floats["bias"] = np.r_[np.zeros(TIME), np.linspace(-2, -12, VOCAB - TIME)]
    floats["bias"][[END, SPANISH]] = 6, 11  # so that some sounds end early, and some are Spanish
    floats |= {"gain": np.ones(SIZE), "nothing": 0, "lowest": -np.inf}
    integers = {"pairs": [0, -1, 2 * MELS], "split": [0, -1, HEADS, HEAD], "flat": [0, -1, SIZE]}
    integers |= {"step": 1, "zero": 0, "one": [1], "two": [2], "three": [3], "far": [LENGTH]}
    return {
        **{name: np.array(one, np.float32) for name, one in floats.items()},
        **{name: np.array(one, np.int64) for name, one in integers.items()},
    }


WEIGHTS = _weights()
_KINDS = [(n, kind) for n in LAYERS for kind in ("key", "value")]
_ENCODER = """
    by_frame = Transpose<perm = [0, 2, 1]>(FEATURES)  paired = Reshape(by_frame, pairs)
    stemmed = MatMul(paired, stem)  STATES = LayerNormalization(stemmed, gain)
"""


def _heads(result, source, weight):
    return f"""
        {weight}m = MatMul({source}, {weight})  {weight}r = Reshape({weight}m, split)
        {result} = Transpose<perm = [0, 2, 1, 3]>({weight}r)"""


def _attend(tag, x, result, keys, values, mask=""):
    scores = f"{tag}s = Add({tag}d, {mask})" if mask else f"{tag}s = Identity({tag}d)"
    return f"""{_heads(f"{tag}h", x, tag)}
        {tag}t = Transpose<perm = [0, 1, 3, 2]>({keys})  {tag}d = MatMul({tag}h, {tag}t)  {scores}
        {tag}p = Softmax({tag}s)  {tag}x = MatMul({tag}p, {values})
        {tag}a = Transpose<perm = [0, 2, 1, 3]>({tag}x)  {tag}f = Reshape({tag}a, flat)
        {tag}u = Add({x}, {tag}f)  {result} = LayerNormalization({tag}u, gain)"""


def _cross(states, name):
    return "".join(_heads(name(n, kind), states, f"x{kind[0]}{n}") for n, kind in _KINDS)


def _decoder(past, present, cross):
    """From `input_ids`, `places` and `mask` to `scores`. Each argument names a layer's tensors."""
    text = """embedded = Gather(tokens, input_ids)
        placed = Gather("decoder.embed_positions.weight", places)  x0 = Add(embedded, placed)"""
    for n in LAYERS:
        for kind in ("key", "value"):
            parts = f"{past(n, kind)}, new{kind}{n}" if past else f"new{kind}{n}"
            text += _heads(f"new{kind}{n}", f"x{n}", f"{kind[0]}{n}")
            text += f" {present(n, kind)} = Concat<axis = 2>({parts})"
        text += _attend(f"q{n}", f"x{n}", f"y{n}", present(n, "key"), present(n, "value"), "mask")
        text += _attend(f"xq{n}", f"y{n}", f"x{n + 1}", cross(n, "key"), cross(n, "value"))
    return f"{text} unbiased = MatMul(x{len(LAYERS)}, head)  scores = Add(unbiased, bias)"


def _save(path, inputs, outputs, body):
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> g ({inputs}) => ({outputs}) {{ {body} }}'
    )
    read = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        numpy_helper.from_array(array, name) for name, array in WEIGHTS.items() if name in read
    )
    onnx.save(model, path)
    return path


def _named(pattern):
    return lambda n, kind: pattern.format(n=n, kind=kind, k=kind[0])


def _declared(name, kind):
    return ", ".join(f"{kind(one[1]) if callable(kind) else kind} {name(*one)}" for one in _KINDS)


def write_export(folder):
    past, present, past_cross, present_cross = (
        _named(f'"{side}.{{n}}.{part}.{{kind}}"')
        for part in ("decoder", "encoder")
        for side in ("past_key_values", "present")
    )
    # As in a real export, positions and the causal mask come from the shape of the cache.
    counted = """
        chunk = Shape<start = 1>(input_ids)  count = Squeeze(chunk)  total = Add(cached, count)
        places = Range(cached, total, step)  columns = Range(zero, total, step)
        rows = Unsqueeze(places, one)  seen = LessOrEqual(columns, rows)
        mask = Where(seen, nothing, lowest)
    """
    own, whole, heard = (f"float[b, {HEADS}, {size}, {HEAD}]" for size in "pte")
    ids, logits = "int64[b, s] input_ids", f"float[b, s, {VOCAB}] logits"
    _save(
        folder / "encoder_model.onnx",
        f"float[batch_size, feature_size, {FRAMES}] input_features",
        f"float[batch_size, {STATES}, {SIZE}] last_hidden_state",
        _ENCODER.replace("FEATURES", "input_features").replace("STATES", "last_hidden_state"),
    )
    _save(
        folder / "decoder_model.onnx",
        f"{ids}, float[b, e, {SIZE}] encoder_hidden_states",
        f"{logits}, {_declared(present, whole)}, {_declared(present_cross, heard)}",
        f"""cached = Identity(zero) {counted} {_cross("encoder_hidden_states", present_cross)}
        {_decoder(None, present, present_cross)} logits = Identity(scores)""",
    )
    _save(
        folder / "decoder_with_past_model.onnx",
        f"{ids}, {_declared(past, own)}, {_declared(past_cross, heard)}",
        f"{logits}, {_declared(present, whole)}",
        f"""held = Shape<start = 2, end = 3>({past(0, "key")})  cached = Squeeze(held) {counted}
        {_decoder(past, present, past_cross)} logits = Identity(scores)""",
    )
    sizes = {"max_source_positions": STATES, "max_target_positions": LENGTH, "vocab_size": VOCAB}
    config = {"model_type": "whisper", "num_mel_bins": MELS, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    return write_vocabulary(folder)


def merge_decoders(folder):
    """Leave one decoder with both as its branches, as the hub's exports have."""
    paths = [folder / f"decoder{part}_model.onnx" for part in ("", "_with_past")]
    first, step = (onnx.load(path).graph for path in paths)
    for info in first.output[len(step.output) :]:  # cross-attention's, which come out empty
        empty = numpy_helper.from_array(np.zeros((0, HEADS, 1, HEAD), np.float32))
        step.node.append(helper.make_node("Constant", [], [info.name], value=empty))
    branches = {
        name: helper.make_graph(graph.node, name, [], first.output)
        for name, graph in (("else_branch", first), ("then_branch", step))
    }
    uses_cache = helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    names = [info.name for info in first.output]
    choice = helper.make_node("If", [uses_cache.name], names, **branches)
    inputs = [*first.input, *step.input[1:], uses_cache]
    graph = helper.make_graph([choice], "merged", inputs, first.output, first.initializer)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
    onnx.save(model, folder / "decoder_model_merged.onnx")
    for path in paths:
        path.unlink()
    return folder


async def write_compiled(folder, encoded="float16"):
    """Two binaries with float16 inputs and outputs. The decoder gives its cache back, shifted.

    With `encoded` as "float", the encoder's outputs are float32 instead.
    """
    cross, given, back = map(
        _named, ("{k}_cache_cross_{n}", "{k}_cache_self_{n}_in", "{k}_cache_self_{n}_out")
    )
    past, present, heard = map(_named, ("past{kind}{n}", "present{kind}{n}", "heard{kind}{n}"))

    def shaped(size, dtype="float16"):
        keys, values = (f"{dtype}[{HEADS}, 1, {a}, {b}]" for a, b in ((HEAD, size), (size, HEAD)))
        return lambda kind: keys if kind == "key" else values

    def edges(ours, theirs, inward, dtype="float16"):
        """AI Hub puts the heads first, and turns its keys."""
        text, to = "", 1 if inward or dtype == "float" else 10
        for n, kind in _KINDS:
            source, result = (theirs, ours) if inward else (ours, theirs)
            turn = f"Transpose<perm = [1, 0, {'3, 2' if kind == 'key' else '2, 3'}]>"
            text += f""" {result(n, kind)}t = {turn}({source(n, kind)})
                {result(n, kind)} = Cast<to = {to}>({result(n, kind)}t)"""
        return text

    shifted = _named("shifted{kind}{n}")
    encoder = _save(
        folder / "HfWhisperEncoder.onnx",
        f"float16[1, {MELS}, {FRAMES}] input_features",
        _declared(cross, shaped(STATES, encoded)),
        f"""FEATURES = Cast<to = 1>(input_features) {_ENCODER} {_cross("STATES", heard)}
        {edges(heard, cross, False, encoded)}""",
    )
    decoder = _save(
        folder / "HfWhisperDecoder.onnx",
        f"""int32[1, 1] input_ids, int32[1] position_ids, float16[1, 1, 1, {LENGTH}] attention_mask,
        {_declared(given, shaped(LENGTH - 1))}, {_declared(cross, shaped(STATES))}""",
        f"float16[1, {VOCAB}, 1, 1] logits, {_declared(back, shaped(LENGTH - 1))}",
        f"""places = Identity(position_ids)  mask = Cast<to = 1>(attention_mask)
        {edges(past, given, True)} {edges(heard, cross, True)} {_decoder(past, present, heard)}
        {" ".join(f"{shifted(*k)} = Slice({present(*k)}, one, far, two)" for k in _KINDS)}
        {edges(shifted, back, False)} column = Transpose<perm = [0, 2, 1]>(scores)
        tall = Unsqueeze(column, three)  logits = Cast<to = 10>(tall)""",
    )
    async with aioqnn.Backend() as backend:
        for path in (encoder, decoder):
            context = await backend.load(path, verify=False, fallback=None)
            await context.save(path.with_suffix(".bin"))
            path.unlink()
    return write_vocabulary(folder)


def write_vocabulary(folder):
    generation = {
        "decoder_start_token_id": START,
        "eos_token_id": END,
        "no_timestamps_token_id": NO_TIMES,
        "prev_sot_token_id": PREVIOUS,
        "max_initial_timestamp_index": 10,
        "suppress_tokens": SUPPRESSED,
        "is_multilingual": True,
        "lang_to_id": {"<|en|>": ENGLISH, "<|es|>": SPANISH},
        "task_to_id": {"transcribe": TRANSCRIBE, "translate": TRANSLATE},
    }
    vocab = {word: number for number, word in enumerate([*WORDS, "<|endoftext|>"])}
    words = {"pattern": {"Regex": " [^ ]+"}, "behavior": "Isolated", "invert": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Split", **words},
        "decoder": {"type": "Fuse"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": WORDS[0]},
    }
    (folder / "generation_config.json").write_text(json.dumps(generation))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def sound(seconds, seed=0, rate=16_000):
    """A tune of random notes, the same at any rate."""
    time = np.arange(round(seconds * rate)) / rate
    notes = np.random.default_rng(seed).uniform(200, 3000, int(seconds * 4) + 1)
    wave = np.sin(2 * np.pi * notes[(time * 4).astype(int)] * time) * np.sin(4 * np.pi * time) ** 2
    return (0.3 * wave).astype(np.float32)


def log_mel(samples, mels=MELS, frames=FRAMES):
    """Whisper's features, written plainly in float64."""

    def hertz(mel):
        return mel * 200 / 3 if mel < 15 else 1000 * 6.4 ** ((mel - 15) / 27)

    edges = [hertz(mel) for mel in np.linspace(0, 15 + 27 * np.emath.logn(6.4, 8), mels + 2)]
    filters = [
        np.interp(np.arange(201) * 40, edges[n : n + 3], [0, 2 / (edges[n + 2] - edges[n]), 0])
        for n in range(mels)
    ]
    padded = np.pad(np.pad(np.float64(samples), (0, frames * 160 - len(samples))), 200, "reflect")
    hann = np.sin(np.pi * np.arange(400) / 400) ** 2
    power = [abs(np.fft.rfft(padded[n * 160 :][:400] * hann)) ** 2 for n in range(frames)]
    logs = np.log10(np.maximum(np.dot(filters, np.transpose(power)), 1e-10))
    return np.float32((np.maximum(logs, logs.max() - 8) + 4) / 4)[None]


class Reference:
    def __init__(self, export):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._encoder, self._decoder = (
            onnxruntime.InferenceSession(export / f"{name}_model.onnx", options)
            for name in ("encoder", "decoder")
        )

    def encode(self, samples, is_first=True):
        features = log_mel(samples)
        features[..., FRAMES if is_first else len(samples) // 160 :] = 0
        return self._encoder.run(None, {"input_features": features})[0]

    def logits(self, states, tokens):
        given = {"input_ids": np.array([tokens], np.int64), "encoder_hidden_states": states}
        return np.float64(self._decoder.run(["logits"], given)[0][0, -1])

    def language(self, samples):
        return ENGLISH + int(
            self.logits(self.encode(samples), [START])[[ENGLISH, SPANISH]].argmax()
        )

    def greedy(self, samples, opening, is_first=True):
        """One window's tokens, and the narrowest lead that any had over the next best."""
        states, tokens, leads = self.encode(samples, is_first), [], []
        while len(opening + tokens) < LENGTH:
            scores = np.where(allowed(tokens), self.logits(states, opening + tokens), -np.inf)
            times, text = np.logaddexp.reduce(scores[TIME:]), scores[:TIME].max()
            scores[: TIME if times > text else 0] = -np.inf
            leads += [abs(times - text), np.ptp(np.sort(scores)[-2:])]
            if scores.argmax() == END:
                break
            tokens.append(int(scores.argmax()))
        return tokens, min(leads)


def allowed(tokens):
    """Which tokens may come next, by the grammar (time word+ time)+ with rising times."""
    ids, times = np.arange(VOCAB), [token for token in tokens if token >= TIME]
    words = (ids < END) & ~np.isin(ids, SUPPRESSED)
    if not tokens:
        return (ids >= TIME) & (ids <= TIME + 10)
    if len(times) % 2 == 0:
        return (ids == END) | (ids >= times[-1])
    return (ids == END) | words | ((ids > times[-1]) & (tokens[-1] < TIME))
