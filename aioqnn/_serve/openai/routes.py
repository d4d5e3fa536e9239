"""The list of the routes of OpenAI's API, under /v1, with the two that describe models."""

import time
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ..endpoint import Site
from ..models import Served
from ..responses import OPENAI, json_response
from .completions import ChatCompletions, Completions
from .embeddings import Embeddings
from .transcriptions import Transcriptions


def routes(site: Site) -> list[Route]:
    started = int(time.time())

    def described(model: Served[Any]) -> dict[str, object]:
        return {"id": model.name, "object": "model", "created": started, "owned_by": "aioqnn"}

    async def models(_: Request) -> Response:
        """Answer GET /v1/models with the models that OpenAI's routes can run.

        Models that take tensors are left out, since apps offer everything in this list to their
        users.
        """
        usable = [one for one in site.catalog if one.route.startswith(OPENAI)]
        return json_response({"object": "list", "data": [*map(described, usable)]})

    async def model(request: Request) -> Response:
        return json_response(described(site.catalog.find(request.path_params["name"], Served)))

    return [
        Route("/v1/chat/completions", ChatCompletions(site), methods=["POST"]),
        Route("/v1/completions", Completions(site), methods=["POST"]),
        Route("/v1/embeddings", Embeddings(site), methods=["POST"]),
        Route("/v1/audio/transcriptions", Transcriptions(site), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
    ]
