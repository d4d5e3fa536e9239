"""The base class of OpenAI's routes, whose requests name their model in the body."""

from collections.abc import Callable
from typing import TypeVar

from ..._tasks.workers import compute
from ...generate._template import TemplateError
from ...generate._tokenizer import TooLongError
from .. import fields
from ..bodies import Body
from ..endpoint import Endpoint, Exchange, Site
from ..limits import Limits
from ..refusal import Refusal

T = TypeVar("T")


class OpenAiEndpoint(Endpoint):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._reading = 0
        self._most_reading = site.limits.requests * len([*site.catalog])

    async def read(
        self, exchange: Exchange, parse: Callable[[Body], T], limits: Limits | None = None
    ) -> T:
        """Receive the request's body and return `parse(body)`, using a thread if the body is large.

        `limits`, if given, replaces the server's limits on the body's size.

        A request cannot count against its model's limit until the body has named that model. So
        each route also limits how many bodies it reads at once, to the sum of all the models'
        limits. A request past that is refused with status 503.
        """
        if self._reading >= self._most_reading:
            raise Refusal("the server is overloaded. Try again in a moment.", 503)
        self._reading += 1
        try:
            body = await exchange.read(limits)
            return parse(body) if body.is_quick() else await compute(parse, body)
        finally:
            self._reading -= 1

    async def explain(self, error: Exception, exchange: Exchange) -> Refusal:
        if isinstance(error, TooLongError):  # LangChain and others test for this code
            return Refusal(error.args[0], code="context_length_exceeded")
        if isinstance(error, TemplateError):
            return Refusal(error.args[0], param="model")
        return await super().explain(error, exchange)


def json_in(body: Body) -> object:
    remedy = "Send an object, as OpenAI's clients do."
    text = bytes(body.take()[: body.json_length])  # only this much was held to the limit on JSON
    return fields.decoded(text, if_too_large="Send less at once.", if_invalid=remedy)
