"""`ServedGraph`, a served model that takes and returns tensors, with its metadata for clients."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..._model.arrays import Array
from ...graph import Graph, inputs_as_given, outputs_as_returned
from ...tensor import TensorInfo
from ..models import Catalog, S, Served
from ..refusal import Refusal
from .parsing import shape_of
from .protocol import VERSION, datatype_of


class ServedGraph(Served[Graph]):
    #: What the model's file notes of it, such as the names of its classes.
    properties: Mapping[str, str] = {}

    @property
    def route(self) -> str:
        return f"/v2/models/{self.name}"

    def graphs(self, loaded: Graph) -> Iterable[Graph]:
        return [loaded]

    def loaded(self, model: Graph) -> None:
        super().loaded(model)
        self.inputs: Mapping[str, TensorInfo] = inputs_as_given(model)
        self.output_names = list(model.outputs)
        self._open_axes = [
            (name, axis)
            for name, info in model.inputs.items()
            for axis, size in enumerate(info.shape)
            if size is None
        ]

    def check_open_axes(self, inputs: Mapping[str, Array], longest: int) -> None:
        """Refuse the request if an open dimension of any of its `inputs` is longer than `longest`.

        Without this limit, a small request could ask for any amount of time and memory.
        """
        for name, axis in self._open_axes:
            shape = inputs[name].shape if name in inputs else ()
            if axis < len(shape) and shape[axis] > longest:
                raise Refusal(
                    f'axis {axis} of input "{name}" has length {shape[axis]}, and this server '
                    f"takes up to {longest}. Split the input, or raise the server's --max-dim."
                )

    def metadata(self) -> dict[str, Any]:
        def described(tensors: Mapping[str, TensorInfo]) -> list[dict[str, Any]]:
            return [
                {"name": name, "datatype": datatype_of(info.dtype), "shape": shape_of(info)}
                for name, info in tensors.items()
            ]

        graph = self.get()
        return {
            "name": self.name,
            "versions": [VERSION],
            "platform": "qnn",
            "inputs": described(self.inputs),
            "outputs": described(outputs_as_returned(graph)),
        }

    def config(self) -> dict[str, Any]:
        """Describe the model's inputs and outputs as a Triton model configuration, for JSON.

        Many clients ask for this rather than for the protocol's own metadata.
        """
        metadata = self.metadata()
        # Ultralytics' client reads this one parameter, as a Python literal.
        noted = {"metadata": {"string_value": ascii(self.properties)}} if self.properties else {}
        return {"name": self.name, "platform": "qnn", "max_batch_size": 0, "parameters": noted} | {
            kind: [
                {"name": one["name"], "data_type": f"TYPE_{one['datatype']}", "dims": one["shape"]}
                for one in metadata[f"{kind}s"]
            ]
            for kind in ("input", "output")
        }


def find(catalog: Catalog, kind: type[S], name: str, version: str = VERSION) -> S:
    """Return the served model for the `name` and `version` in a URL, or refuse the request.

    The model must be an instance of `kind`. Every model has only the version "1".
    """
    model = catalog.find(name, kind)
    if version != VERSION:
        raise Refusal(f'{name} has only the version "{VERSION}".', 404)
    return model
