"""Calls QNN's System library, which reads a context binary's description without a device."""

import functools
from typing import NamedTuple

from ..errors import BackendNotFoundError, ModelError, UnsupportedError
from .abi import CData, ffi, text, version
from .discovery import BACKEND_IDS
from .library import Table, providers
from .socs import reported
from .tensors import NativeTensor, read_tensors


class GraphInfo(NamedTuple):
    """The name, inputs and outputs of one graph in a context binary, as QNN describes them."""

    name: str
    inputs: tuple[NativeTensor, ...]
    outputs: tuple[NativeTensor, ...]


class BinaryInfo(NamedTuple):
    """What a context binary says about itself: its backend, SDK and chip, and its `graphs`.

    `backend_id` is QNN's number for the backend that made it. `build_id` and `api_version` are the
    versions of that SDK and of its API. `soc` is QNN's number for the chip that it was compiled
    for, and `architecture` is the NPU's Hexagon version, such as 73. Each of those two is None if
    the binary does not say.

    `updatable` says whether a graph has weights that can be replaced after the load, as by a LoRA
    adapter. `shares_weights` says whether an HTP binary's graphs keep one copy between them.
    """

    backend_id: int
    build_id: str
    api_version: tuple[int, int, int]
    soc: int | None
    architecture: int | None
    graphs: tuple[GraphInfo, ...]
    updatable: bool = False
    shares_weights: bool = False


def _check_version(what: str, number: int) -> None:
    if number not in (1, 2, 3):
        raise UnsupportedError(
            f"QNN described a {what} in version {number} of its format, and aioqnn reads "
            "versions 1 to 3. Upgrade aioqnn."
        )


def read_graph_info(struct: CData) -> GraphInfo:
    """Copy QNN's description of a graph, a ``QnnSystemContext_GraphInfo_t``, to Python values."""
    _check_version("graph", struct.version)
    graph = struct.graphInfoV1
    return GraphInfo(
        text(graph.graphName),
        read_tensors(graph.graphInputs, graph.numGraphInputs),
        read_tensors(graph.graphOutputs, graph.numGraphOutputs),
    )


def _shares_weights(struct: CData) -> bool:
    graph, second = struct.graphInfoV3, "QnnHtpSystemContext_GraphBlobInfoV2_t"
    start = ffi.sizeof("QnnHtpSystemContext_GraphBlobInfo_t")
    if struct.version < 3 or graph.graphBlobInfoSize < start + ffi.sizeof(second):
        return False
    blob = ffi.cast(f"{second} *", ffi.cast("char *", graph.graphBlobInfo) + start)
    return bool(graph.graphBlobInfo and blob.version == 2 and blob.sharedWeightsSize)


def read_binary_info(struct: CData) -> BinaryInfo:
    """Copy QNN's description of a binary, a ``QnnSystemContext_BinaryInfo_t``, to Python values."""
    _check_version("binary", struct.version)
    soc = architecture = None
    if struct.version < 3:
        info = struct.contextBinaryInfoV1
    else:
        info = struct.contextBinaryInfoV3
        soc = reported(info.socModel)
        blob = ffi.cast("QnnHtpSystemContext_ContextBlobInfo_t *", info.contextMetadata)
        whole = blob and info.contextMetadataSize >= ffi.sizeof(ffi.typeof(blob).item)
        if info.backendId == BACKEND_IDS["htp"] and whole and blob.version == 1:
            architecture = blob.contextBinaryContextBlobInfoV1.dspArch or None
    graphs = [info.graphs[index] for index in range(info.numGraphs)]
    return BinaryInfo(
        backend_id=info.backendId,
        build_id=text(info.buildId),
        api_version=version(info.coreApiVersion),
        soc=soc,
        architecture=architecture,
        graphs=tuple(map(read_graph_info, graphs)),
        updatable=any(one.version > 1 and one.graphInfoV2.numUpdateableTensors for one in graphs),
        shares_weights=info.backendId == BACKEND_IDS["htp"] and any(map(_shares_weights, graphs)),
    )


class System(Table):
    """QNN's System library, loaded from `path`. It reads context binaries without a device."""

    def __init__(self, path: str) -> None:
        offered = providers(path, "QnnSystemInterface_getProviders", "QnnSystemInterface_t")
        usable = [provider for provider in offered if provider.systemApiVersion.major == 1]
        if not usable:
            raise BackendNotFoundError(
                f"{path} does not offer version 1 of the QNN System API. "
                "Install a QAIRT 2.x SDK or the onnxruntime-qnn wheel."
            )
        self.path = path
        self.provider = max(usable, key=lambda provider: version(provider.systemApiVersion))
        self.api_version = version(self.provider.systemApiVersion)
        last = "systemContextFree" if self.api_version < (1, 4) else None
        super().__init__("QNN", self.provider.v1_7, last)

    def binary_info(self, binary: bytes | memoryview) -> BinaryInfo:
        doing = "read the context binary"
        handle = self.create("systemContextCreate", doing=doing, error=ModelError)
        try:
            info = ffi.new("QnnSystemContext_BinaryInfo_t **")
            with ffi.from_buffer(binary) as data:
                arguments = handle, data, len(data), info, ffi.new("uint64_t *")
                self.call("systemContextGetBinaryInfo", *arguments, doing=doing, error=ModelError)
                return read_binary_info(info[0])
        finally:
            self.status("systemContextFree", handle)


@functools.cache
def open_system(path: str) -> System:
    return System(path)
