"""The models that are served: whether each is ready, and what it says about itself."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .._runtime.choices import Priority
from .._words import quoted
from ..errors import DeviceLostError
from ..graph import Graph, inputs_as_given, let_go, outputs_as_returned
from ..tensor import TensorInfo
from .parsing import shape_of
from .protocol import VERSION, Refusal, datatype_of

log = logging.getLogger("aioqnn.serve")

_OUTCOMES = ("success", "fail", "cancel", "timeout", "overload")


class Served:
    """A model. It has its name from the start, and its graph once that has loaded."""

    def __init__(self, name: str, priority: Priority = "normal") -> None:
        self.name, self.priority = name, priority
        self.inputs: Mapping[str, TensorInfo] = {}
        self.output_names: list[str] = []
        self.in_flight = 0
        self._graph: Graph | None = None
        self._lost = False
        self._counts: Counter[str] = Counter()
        self._nanoseconds: Counter[str] = Counter()
        self._last_request = 0.0

    def loaded(self, graph: Graph) -> None:
        self._graph, self.inputs = graph, inputs_as_given(graph)
        self.output_names = list(graph.outputs)

    @property
    def is_ready(self) -> bool:
        return self._graph is not None and not self._lost

    def graph(self) -> Graph:
        if self._graph is None:
            raise Refusal(f"{self.name} is still loading.", 503)
        if self._lost:
            raise Refusal(f"{self.name} was lost with the NPU. Restart the server.", 503)
        return self._graph

    async def notice_loss(self) -> None:
        """Wait for any reload after an NPU restart, and see whether the model came back."""
        try:
            if self._graph is not None and not self._lost:
                await let_go(self._graph)
        except DeviceLostError as error:
            self._lost = True
            log.error("%s is no longer ready: %s", self.name, error)

    def count(self, outcome: str, nanoseconds: int) -> None:
        self._counts[outcome] += 1
        self._nanoseconds[outcome] += nanoseconds
        self._last_request = time.time()

    def metadata(self) -> dict[str, Any]:
        def described(tensors: Mapping[str, TensorInfo]) -> list[dict[str, Any]]:
            return [
                {"name": name, "datatype": datatype_of(info.dtype), "shape": shape_of(info)}
                for name, info in tensors.items()
            ]

        return {
            "name": self.name,
            "versions": [VERSION],
            "platform": "qnn",
            "inputs": described(self.inputs),
            "outputs": described(outputs_as_returned(self.graph())),
        }

    def config(self) -> dict[str, Any]:
        """The same in the words of Triton's model configuration, which many clients ask for."""
        metadata = self.metadata()
        return {"name": self.name, "platform": "qnn", "max_batch_size": 0} | {
            kind: [
                {"name": one["name"], "data_type": f"TYPE_{one['datatype']}", "dims": one["shape"]}
                for one in metadata[f"{kind}s"]
            ]
            for kind in ("input", "output")
        }

    def statistics(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "version": VERSION,
            "last_inference": int(self._last_request * 1000),
            "inference_count": self._counts["success"],
            "execution_count": self._counts["success"],
            "in_flight": self.in_flight,
            "inference_stats": {
                outcome: {"count": self._counts[outcome], "ns": self._nanoseconds[outcome]}
                for outcome in _OUTCOMES
            },
        }


class Catalog:
    def __init__(self, models: Iterable[Served]) -> None:
        self._models = {model.name: model for model in models}

    def __iter__(self) -> Iterator[Served]:
        return iter(self._models.values())

    def find(self, name: str, version: str = VERSION) -> Served:
        if name not in self._models:
            raise Refusal(f"no model has that name. There are {quoted(self._models)}.", 404)
        if version != VERSION:
            raise Refusal(f'{name} has only the version "{VERSION}".', 404)
        return self._models[name]
