"""A tiny embedding model in a sentence-transformers folder, and the same model in NumPy."""

import json

import numpy as np

from tests.support import models

WORDS = ["[UNK]", "[CLS]", "[SEP]", *"abcdefghijklm"]
TABLE = np.random.default_rng(5).normal(size=(len(WORDS), 8)).astype(np.float32)
LONGEST = 8


def token_vectors(text):
    return np.tanh(TABLE[[WORDS.index(word) for word in f"[CLS] {text} [SEP]".split()]])


def reference(text, pool=lambda rows: rows.mean(0)):
    vector = pool(token_vectors(text))
    return vector / np.linalg.norm(vector)


def write(folder, length="length"):
    """`length` is the export's: a number, or the name of an open dimension."""
    (folder / "1_Pooling").mkdir(parents=True)
    ids = np.int64, (1 if isinstance(length, int) else "batch", length)
    nodes = [
        models.node("Gather", "table input_ids", "rows"),
        models.node("Cast", "attention_mask", "flat", to=1),
        models.node("Unsqueeze", "flat last", "mask"),
        models.node("Tanh", "rows", "bent"),
        models.node("Mul", "bent mask", "last_hidden_state"),
    ]
    models.build(
        folder / "model.onnx",
        nodes,
        {"input_ids": ids, "attention_mask": ids},
        {"last_hidden_state": (np.float32, (*ids[1], 8))},
        {"table": TABLE, "last": np.array([2])},
    )
    tokenizer = {
        "version": "1.0",
        "truncation": {"max_length": 3, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": {
            "type": "WordLevel",
            "vocab": {word: index for index, word in enumerate(WORDS)},
            "unk_token": "[UNK]",
        },
    }
    put(folder, "tokenizer.json", tokenizer)
    put(folder, "sentence_bert_config.json", {"max_seq_length": LONGEST})
    put(folder, "1_Pooling/config.json", {"pooling_mode_mean_tokens": True})
    return put_stages(folder, "Transformer", "Pooling", "Normalize")


def put(folder, name, value):
    (folder / name).write_text(json.dumps(value))
    return folder


def put_stages(folder, *names):
    stages = [
        {"type": f"sentence_transformers.models.{name}", "path": f"{at}_{name}"}
        for at, name in enumerate(names)
    ]
    return put(folder, "modules.json", stages)
