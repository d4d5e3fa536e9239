"""The route /v1/embeddings, which returns a vector for each text of a request."""

import base64
import json

from ..._model.arrays import Array
from ..._runtime.choices import priority_of
from ..._tasks.workers import compute
from ...embed._embedder import embed_counting
from ..bodies import Answer, Piece
from ..endpoint import Exchange
from ..refusal import Refusal
from . import parsing
from .endpoint import OpenAiEndpoint, json_in
from .models import ServedEmbedder


class Embeddings(OpenAiEndpoint):
    async def serve(self, exchange: Exchange) -> None:
        asked = await self.read(exchange, lambda body: parsing.embedding(json_in(body)))
        served = self.site.catalog.find(asked.model, ServedEmbedder)
        embedder = exchange.admit(served)
        vectors, tokens = await embed_counting(embedder, asked.texts, False, exchange.cancel)
        if asked.dimensions not in (None, size := vectors.shape[1]):
            raise Refusal(
                f"the vectors of {served.name} have {size} dimensions, and this server does not "
                'shorten them. Leave "dimensions" out.',
                param="dimensions",
                code="unsupported_parameter",
            )
        priority = priority_of(served.priority)
        await exchange.answer(await compute(_answer, asked, vectors, tokens, priority=priority))


def _answer(asked: parsing.Embedding, vectors: Array, tokens: int) -> Answer:
    """Build the JSON response to the request `asked`, from one row of `vectors` for each text.

    `tokens` is the number of tokens in all the texts. The JSON is written a vector at a time, so
    that the GIL is never held for long.
    """
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    head = json.dumps({"object": "list", "model": asked.model, "usage": usage})
    pieces: list[Piece] = [f'{head[:-1]}, "data": ['.encode()]
    for index, vector in enumerate(vectors.astype("<f4", copy=False)):
        values = base64.b64encode(vector.data).decode() if asked.as_base64 else vector.tolist()
        item = {"object": "embedding", "index": index, "embedding": values}
        pieces.append((b", " if index else b"") + json.dumps(item, allow_nan=False).encode())
    return Answer([*pieces, b"]}"])
