"""The kinds of model that OpenAI's routes run."""

from collections.abc import Iterable
from typing import NamedTuple

from ...embed import Embedder
from ...generate import Generator
from ...generate._generator import graphs_of, tokenizer_of
from ...generate._tokenizer import Tokenizer
from ...graph import Graph
from ...transcribe import Transcriber
from ...transcribe._transcriber import whisper_graphs
from ..models import Served
from .sessions import SessionPool


class LanguageModel(NamedTuple):
    generator: Generator
    tokenizer: Tokenizer
    sessions: SessionPool

    @classmethod
    async def of(cls, generator: Generator, cache_memory: int) -> "LanguageModel":
        return cls(generator, await tokenizer_of(generator), SessionPool(generator, cache_memory))


class ServedGenerator(Served[LanguageModel]):
    @property
    def route(self) -> str:
        is_raw = self.is_ready and not self.get().tokenizer.template
        return "/v1/completions" if is_raw else "/v1/chat/completions"

    def graphs(self, loaded: LanguageModel) -> Iterable[Graph]:
        return graphs_of(loaded.generator)


class ServedEmbedder(Served[Embedder]):
    route = "/v1/embeddings"

    def graphs(self, loaded: Embedder) -> Iterable[Graph]:
        return [loaded.graph]


class ServedTranscriber(Served[Transcriber]):
    route = "/v1/audio/transcriptions"

    def graphs(self, loaded: Transcriber) -> Iterable[Graph]:
        return whisper_graphs(loaded)
