"""The models that are served: whether each is ready, and how its requests have ended."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from .._runtime.choices import Priority
from .._words import quoted
from ..errors import DeviceLostError
from ..graph import Graph, wait_for_abandoned_calls
from .refusal import Refusal

log = logging.getLogger("aioqnn.serve")

T = TypeVar("T")
OUTCOMES = ("success", "fail", "cancel", "timeout", "overload")


class Served(Generic[T]):
    """The base class of the server's models: a `name`, request statistics and the loaded model.

    `priority` is the one that the model's calls have on the device by default. The object exists
    from the server's start, so that routes can report a model that is still loading. `T` is the
    type of the object that runs the model once it has loaded, such as `Graph`.
    """

    def __init__(self, name: str, priority: Priority = "normal") -> None:
        self.name, self.priority = name, priority
        self.in_flight = 0
        self.counts: Counter[str] = Counter()  #: of requests, by outcome
        self.nanoseconds: Counter[str] = Counter()  #: that those requests took
        #: Nanoseconds that went on reading inputs and on writing outputs, for calls that succeeded.
        self.parsing = self.answering = 0
        self.last_request = 0.0  #: when it ended, as `time.time` has it
        self._loaded: T | None = None
        self._lost = False

    @property
    def route(self) -> str:
        """The URL path at which clients call the model."""
        raise NotImplementedError

    def graphs(self, loaded: T) -> Iterable[Graph]:
        """Every graph that `loaded`, the object that runs this model, executes."""
        raise NotImplementedError

    def loaded(self, model: T) -> None:
        """Keep the object that runs the model, now that it has loaded, and so become ready."""
        self._loaded = model

    @property
    def is_ready(self) -> bool:
        return self._loaded is not None and not self._lost

    def get(self) -> T:
        """The loaded model. Refuses the request if it is loading, or was lost with the NPU."""
        if self._loaded is None:
            raise Refusal(f"{self.name} is still loading.", 503)
        if self._lost:
            raise Refusal(f"{self.name} was lost with the NPU. Restart the server.", 503)
        return self._loaded

    async def notice_loss(self) -> None:
        """Wait for the model's reload after an NPU restart, and mark it not ready if that fails.

        This does nothing for a model that is still loading, or is already marked as lost.
        """
        try:
            for graph in self.graphs(self.get()) if self.is_ready else ():
                await wait_for_abandoned_calls(graph)
        except DeviceLostError as error:
            self._lost = True
            log.error("%s is no longer ready: %s", self.name, error)

    def count(self, outcome: str, nanoseconds: int) -> None:
        self.counts[outcome] += 1
        self.nanoseconds[outcome] += nanoseconds
        self.last_request = time.time()


S = TypeVar("S", bound=Served[Any])


class Catalog:
    """All the models of one server, by name."""

    def __init__(self, models: Iterable[Served[Any]]) -> None:
        self._models = {model.name: model for model in models}

    def __iter__(self) -> Iterator[Served[Any]]:
        return iter(self._models.values())

    def find(self, name: str, kind: type[S]) -> S:
        """Return the served model called `name`, which must be an instance of `kind`.

        `kind` is the class of model that the calling route runs. The request is refused if there is
        no such model, or if it is of another class.
        """
        if name not in self._models:
            message = f"no model has that name. There are {quoted(self._models)}."
            raise Refusal(message, 404, param="model", code="model_not_found")
        if not isinstance(model := self._models[name], kind):
            raise Refusal(
                f"{name} is not served on this route. Use {model.route}, or start the server with "
                "another --task for it.",
                param="model",
            )
        return model
