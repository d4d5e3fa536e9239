"""Reads the configuration of a language model bundle from Qualcomm AI Hub. All of it blocks.

Such a bundle is a folder of context binaries, made for Qualcomm's Genie runtime.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PureWindowsPath

import numpy as np

from .._model.arrays import Array
from .._qnn.power import MODES
from .._words import DOWNLOAD_AGAIN
from ..errors import ModelError, UnsupportedError
from ._config import Config
from ._rope import Rope
from ._sampler import Sampling
from ._tokenizer import TextFiles

_TABLE_TYPES = {"float32": "<f4", "float16": "<f2", "ufixed8": "u1", "ufixed16": "<u2"}


class Bundle:
    """The files and settings of a language model that comes compiled from Qualcomm AI Hub.

    Such a bundle is a folder of context binaries and a tokenizer, made for Genie, Qualcomm's
    runtime for language models. `config` is Genie's JSON file in that folder, already parsed. It
    gives the paths of those files, the context length, the stop tokens, and the settings for
    sampling and RoPE. The constructor raises `UnsupportedError` for a kind of model that aioqnn
    cannot run.
    """

    def __init__(self, config: Config) -> None:
        self.folder, dialog = config.path.parent, config["dialog"]
        self._refuse_unless("dialog", dialog.get("type", str, "basic"), "basic")
        model, context = dialog["engine"]["model"], dialog["context"]
        self._htp, self._embedding = dialog["engine"]["backend"]["QnnHtp"], dialog["embedding"]
        self._positions = model["positional-encoding"]
        self._refuse_unless("positional encoding", self._positions.get("type", str, "rope"), "rope")
        self._scaling = self._positions["rope-scaling"]
        self._rope_type = self._scaling.get("rope-type", str, "default")
        self._refuse_unless("RoPE", self._rope_type, "default", "llama3", "longrope")
        self.binaries = [*dict.fromkeys(map(self._file, model["binary"].each("ctx-bins", str)))]
        if not self.binaries:
            raise model["binary"].error("ctx-bins", "names no context binary")
        self.size = context.get("size", int, 0)
        self._vocab_size = context.get("n-vocab", int, 0)
        self._stops = *context.each("eos-token", int), *context.each("eot-token", int)
        self.spill_fill = self._htp.get("spill-fill-bufsize", int, 0)
        self.performance = self._performance(dialog["engine"]["backend"])
        tokenizer = self._file(dialog["tokenizer"].get("path", str, "") or "tokenizer.json")
        bos, eos = (
            next((token for token in context.each(key, int) if 0 <= token < 2**31), None)
            for key in ("bos-token", "eos-token")
        )
        self.text = TextFiles(self.folder, tokenizer, _sampling(dialog["sampler"]), bos, eos)

    def vocabulary(self, logits: int) -> tuple[int, frozenset[int]]:
        """Give the size of the vocabulary, and the token ids that stop a generation.

        Both come from the model's configuration file. `logits` is how many logits the graphs give,
        which may include padding. Published configurations can have the figures of other models. So
        a stop token past the logits is dropped. If the file's "n-vocab" is over `logits`, or too
        small to hold the stop tokens, `logits` is given as the size instead.
        """
        stops = frozenset(token for token in self._stops if 0 <= token < logits)
        is_sound = max(stops, default=0) < self._vocab_size <= logits
        return self._vocab_size if is_sound else logits, stops

    def _performance(self, backend: Config) -> str | None:
        """Read the NPU's performance mode that an AI Hub language model asks for, such as "burst".

        The mode is the first ``perf_profile`` that aioqnn knows in the extensions file. That is the
        JSON file that the `backend` section of the model's configuration names, or else
        htp_backend_ext_config.json. The result is None if that file is missing or damaged, or has
        no such mode.
        """
        with suppress(ModelError):  # the model runs without the file, only at other clocks
            path = self._file(backend.get("extensions", str, "") or "htp_backend_ext_config.json")
            for device in Config.read(path).each("devices", dict):
                for core in Config(path, device).each("cores", dict):
                    if (mode := Config(path, core).get("perf_profile", str, "")) in MODES:
                        return mode
        return None

    def _refuse_unless(self, what: str, kind: str, *known: str) -> None:
        """Raise `UnsupportedError` unless `kind` is one of the `known` values of a setting.

        `kind` is the type that an AI Hub language model's configuration gives for something, such
        as its RoPE. `what` names that thing, for the message.
        """
        if kind not in known:
            raise UnsupportedError(
                f'{self.folder} has the {what} type "{kind}", and aioqnn knows {", ".join(known)}. '
                "Run it with Qualcomm's Genie, or take another bundle."
            )

    def _file(self, name: str) -> Path:
        """Give the path, in an AI Hub model's folder, of a file that its configuration names.

        `name` is taken as relative to that folder. It is often a path on another machine, so only
        its last part is used if it is absolute, leads outside or does not exist. The result may not
        exist.
        """
        path = PureWindowsPath(name)  # which takes either kind of slash
        inside = self.folder.joinpath(*path.parts)
        if path.anchor or ".." in path.parts or not inside.exists():
            return self.folder / path.name
        return inside

    def rope(self, pairs: int, context_length: int) -> Rope:
        """Work out a language model's rotary position embedding (RoPE) from its configuration.

        `pairs` is the number of pairs of channels in an attention head, and the result has a
        frequency for each. `context_length` is the one that the model was built for, and not a
        shorter one that the user asked for, since LongRoPE's frequencies depend on it. Settings
        that do not fit raise `ModelError`.
        """
        scaling = self._scaling
        if self._positions.get("rope-dim", int, pairs) != pairs:
            raise self._positions.error("rope-dim", f"must be {pairs}, as the graphs have it")
        theta = self._positions.positive("rope-theta", self._htp.positive("rope-theta", 10000))
        rope = Rope.plain(pairs, theta)
        if self._rope_type == "default":
            return rope
        factor = scaling.positive("factor", 1)
        if (trained := scaling.get("original-max-position-embeddings", int)) < 2:
            raise scaling.error("original-max-position-embeddings", "must be above 1")
        if self._rope_type == "llama3":
            low, high = scaling.positive("low-freq-factor"), scaling.positive("high-freq-factor")
            return rope.llama3(factor, low, high, trained)
        key = "long-factor" if context_length > trained else "short-factor"
        if len(divisors := scaling.each(key, float)) != pairs or min(divisors) <= 0:
            raise scaling.error(key, f"must hold {pairs} numbers above 0")
        return rope.longrope(divisors, factor, trained)

    def embed(self, vocab_size: int, size: int) -> Callable[[Array], Array]:
        """Open a language model's embedding table, and give a function from ids to vectors.

        The table is a file in the model's folder, with `vocab_size` rows of `size` values. The
        function takes an array of token ids, and returns a float32 row for each. It is needed by
        graphs that take embeddings in place of ids.
        """
        embedding = self._embedding
        path, kind = (
            self._file(embedding.get("lut-path", str)),
            embedding.get("datatype", str, "float32"),
        )
        self._refuse_unless("embedding", kind, *_TABLE_TYPES)
        try:
            table = np.memmap(path, _TABLE_TYPES[kind], "r", shape=(vocab_size, size))
        except (OSError, ValueError) as error:
            raise ModelError(
                f"{path} should hold {vocab_size} embeddings of {size} {kind}: {error}. "
                f"{DOWNLOAD_AGAIN}"
            ) from None
        if table.dtype.kind == "f":
            return lambda ids: np.asarray(table[ids], np.float32)
        codes = embedding["quant-param"]
        scale, offset = codes.positive("scale"), codes.get("offset", int)
        return lambda ids: (np.asarray(table[ids], np.float32) + offset) * scale


def _sampling(sampler: Config) -> Sampling:
    """Read the temperature, top-k and top-p from the `sampler` section of a model's configuration.

    If it says "greedy", or has no temperature, the temperature is 0. That file is made for Genie,
    Qualcomm's runtime for language models. Its seed is ignored, since with it a question would
    always get the same answer.
    """
    top_k, top_p = sampler.get("top-k", int, 0), sampler.get("top-p", float, 1)
    temperature = 0 if sampler.get("greedy", bool, False) else sampler.get("temp", float, 0)
    return Sampling(max(temperature, 0), max(top_k, 0) or None, top_p if 0 < top_p < 1 else None)
