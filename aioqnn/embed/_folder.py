"""Reads an embedding model's folder.

It finds the ONNX file and the tokenizer, and the settings for pooling, normalizing and the length
of texts. Everything here blocks, and so runs on a worker thread.
"""

import json
import os
from pathlib import Path

from .._words import quoted
from ..errors import InputError, ModelError, UnsupportedError
from ..generate._config import Config
from ..generate._folders import export_command, local_files, onnx_file_in
from ..generate._tokenizer import CHARACTERS_PER_TOKEN, TooLongError, check_text, read_tokenizer
from ._pooling import POOLINGS

_WANTED = ["*config.json", "config_*.json", "modules.json", "tokenizer.json", "*Pooling/*.json"]
#: How older versions of sentence-transformers name each pooling, after "pooling_mode_".
_FLAGS = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens"}
_USUAL_LENGTH = 512
#: These count positions from 2, so they take two tokens fewer than they have positions.
_OFFSET_BY_TWO = ("roberta", "xlm-roberta", "camembert", "mpnet")


class Folder:
    def __init__(self, given: str | os.PathLike[str], name: str, pooling: str | None) -> None:
        self.name = name
        self.path, variant = local_files(given, _WANTED)
        if not (model := variant or onnx_file_in(self.path)):
            raise ModelError(
                f"{given} is no folder with an ONNX file. Give one that holds model.onnx or "
                f"onnx/model.onnx, as {export_command(given, 'feature-extraction')} writes it."
            )
        self.model = model
        stages = self._stages()
        #: Stages such as Dense, which only an export with a "sentence_embedding" output holds.
        self.other_stages = sorted({*stages} - {"Transformer", "Pooling", "Normalize"})
        self.normalizes = "Normalize" in stages or not stages
        pools = Config.read_if_there(self.path / stages.get("Pooling", "1_Pooling") / "config.json")
        self.poolings = [pooling] if pooling else _poolings(pools)

        prompts = Config.read_if_there(self.path / "config_sentence_transformers.json")
        #: How many of a vector's first values are kept, after normalizing. None keeps them all.
        self.dimensions = prompts.get("truncate_dim", int, 0) or None
        default = prompts.get("default_prompt_name", str, "")
        self._prompt = prompts["prompts"].get(default, str) if default else ""
        if self._prompt and not pools.get("include_prompt", bool, True):
            raise UnsupportedError(
                f"{given} leaves its default prompt out of the pooling, which aioqnn cannot. "
                "Use another model."
            )
        own = Config.read_if_there(self.path / "sentence_bert_config.json")
        self._lowers = own.get("do_lower_case", bool, False)
        self.max_tokens = own.get("max_seq_length", int, 0) or self._length_limit()
        self._tokenizer = read_tokenizer(self.path / "tokenizer.json")
        whole, bare = (self._tokenizer.encode("a", add_special_tokens=on) for on in (True, False))
        #: How many special tokens, such as [SEP], follow a text's own.
        self._closing = whole[::-1].index(bare[-1]) if bare and bare[-1] in whole else 0

    def encode(self, texts: list[str], most: int, truncate: bool) -> list[list[int]]:
        """Tokenize `texts`, and return a list of token ids for each.

        The ids include the model's default prompt, if it has one, and its special tokens. A text of
        more than `most` tokens is cut to that many if `truncate` is true, and raises `InputError`
        otherwise.
        """
        return [self._encode(text, f"text {at}", most, truncate) for at, text in enumerate(texts)]

    def _encode(self, text: str, what: str, most: int, truncate: bool) -> list[int]:
        text, characters = self._prompt + check_text(text, what), most * CHARACTERS_PER_TOKEN
        if len(text) > characters and not truncate:
            raise self._too_long(what, f"{len(text):,} characters", most)
        text = text[:characters]
        ids = self._tokenizer.encode(text.lower() if self._lowers else text)
        if not ids:
            raise InputError(f"{what} has no tokens. Give some text.")
        if len(ids) <= most:
            return ids
        if not truncate:
            raise self._too_long(what, f"{len(ids):,} tokens", most)
        return ids[: most - self._closing] + ids[len(ids) - self._closing :]

    def _too_long(self, what: str, size: str, most: int) -> TooLongError:
        return TooLongError(
            f"{what} has {size}, and {self.name} takes {most:,} tokens. Split it into shorter "
            "texts. In Python, truncate=True embeds only its start."
        )

    def _stages(self) -> dict[str, str]:
        """Read modules.json, in which sentence-transformers lists the stages of a model.

        A text goes through those in order. The result maps each stage's class name, such as
        "Pooling" or "Normalize", to the name of its subfolder. It is empty if there is no such
        file. A damaged file raises `ModelError`.
        """
        if not (path := self.path / "modules.json").exists():
            return {}
        try:
            listed = json.loads(path.read_bytes())
            return {one["type"].rpartition(".")[2]: Path(one["path"]).name for one in listed}
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise ModelError(f"{path} is not a list of stages. Mend or fetch it.") from None

    def _length_limit(self) -> int:
        config = Config.read_if_there(self.path / "config.json")
        positions = config.get("max_position_embeddings", int, 0)
        if positions and config.get("model_type", str, "") in _OFFSET_BY_TWO:
            positions -= 2
        tokenizer = Config.read_if_there(self.path / "tokenizer_config.json")
        limits = positions, tokenizer.get("model_max_length", float, 0)
        # A tokenizer with no limit has an enormous one.
        return int(min((one for one in limits if 0 < one < 2**20), default=_USUAL_LENGTH))


def _poolings(config: Config) -> list[str]:
    modes = config.each("pooling_mode", str) or [
        mode
        for mode in POOLINGS
        if config.get(f"pooling_mode_{_FLAGS.get(mode, mode)}", bool, False)
    ]
    if not {*modes} <= {*POOLINGS}:
        raise config.error("pooling_mode", f"must be among {quoted(POOLINGS)}")
    return modes
