"""Versions of QNN's structs and tables that the libraries here do not all produce."""

import numpy as np
import pytest

import aioqnn
from aioqnn._qnn import library as libraries
from aioqnn._qnn import socs
from aioqnn._qnn.abi import ffi
from aioqnn._qnn.system import read_binary_info
from aioqnn._qnn.tensors import NativeTensor, read_tensor, write_tensor

PER_AXIS = aioqnn.Quantization((0.5, 0.25), (3, 0), axis=1)
TENSOR = NativeTensor(7, "bild:0/ä", 0, 0x0408, (1, 2), PER_AXIS)


@pytest.mark.parametrize("binary_version", [1, 2, 3])
@pytest.mark.parametrize("graph_version", [1, 2, 3])
@pytest.mark.parametrize("tensor_version", [1, 2])
def test_binary_info(binary_version, graph_version, tensor_version):
    tensors = ffi.new("Qnn_Tensor_t[]", 1)
    keep = [write_tensor(tensors[0], TENSOR), ffi.new("char[]", b"main")]
    tensors[0].version = tensor_version
    if tensor_version == 1:  # what lies past its end is no pointer
        tensors[0].v2.isDynamicDimensions = ffi.cast("uint8_t *", 1)
    graph = [graph_version, [keep[1], 1, tensors, 0, ffi.NULL]]
    graphs = ffi.new("QnnSystemContext_GraphInfo_t[]", [graph, graph])
    binary = ffi.new("QnnSystemContext_BinaryInfo_t *", [binary_version])
    body = binary.contextBinaryInfoV3 if binary_version == 3 else binary.contextBinaryInfoV1
    body.backendId, body.numGraphs, body.graphs = 6, 2, graphs
    assert read_binary_info(binary).graphs == (("main", (TENSOR,), ()),) * 2


def test_newer_versions_are_refused():
    with pytest.raises(aioqnn.UnsupportedError, match="version 4"):
        read_binary_info(ffi.new("QnnSystemContext_BinaryInfo_t *", [4]))
    with pytest.raises(aioqnn.UnsupportedError, match="version 3"):
        read_tensor(ffi.new("Qnn_Tensor_t *", [3]))


def test_bit_width_encodings():
    struct = ffi.new("Qnn_Tensor_t *")
    keep = [write_tensor(struct, TENSOR), ffi.new("float[]", [0.5, 2])]
    params = struct.v2.quantizeParams
    params.quantizationEncoding, params.bwScaleOffsetEncoding = 2, [4, 0.5, -8]
    assert read_tensor(struct).quantization == aioqnn.Quantization(0.5, 8)
    params.quantizationEncoding, params.bwAxisScaleOffsetEncoding = 3, [4, 1, 2, keep[1], ffi.NULL]
    assert read_tensor(struct).quantization == aioqnn.Quantization([0.5, 2], 0, axis=1)
    assert read_tensor(struct).info().dtype == np.float32


def test_a_type_that_numpy_lacks_is_named():
    with pytest.raises(aioqnn.UnsupportedError, match='"w" holds bfloat16'):
        NativeTensor(1, "w", 0, 0x0226, (1,)).info()


def providers(monkeypatch, *versions):
    made = [ffi.new("QnnInterface_t *", {"apiVersion": [version]}) for version in versions]
    for provider in made:
        provider.backendId = 6
        for name in ("signalFree", "contextCreateFromBinaryWithSignal"):
            setattr(provider.v2_32, name, ffi.cast(ffi.typeof(getattr(provider.v2_32, name)), 1))
    monkeypatch.setattr(libraries, "providers", lambda *_: made)


def test_the_newest_version_2_provider_is_chosen(monkeypatch):
    providers(monkeypatch, (2, 27, 0), (3, 0, 0), (2, 36, 1), (1, 14, 0))
    library = libraries.Library("libQnnHtp.so")
    assert library.api_version == (2, 36, 1)
    assert library.function("contextCreateFromBinaryWithSignal")


def test_an_old_table_is_not_read_past_its_end(monkeypatch):
    providers(monkeypatch, (2, 15, 0))
    library = libraries.Library("libQnnHtp.so")
    assert library.function("signalFree")
    assert not library.function("contextCreateFromBinaryWithSignal")


def test_another_major_version_is_refused(monkeypatch):
    providers(monkeypatch, (3, 1, 0))
    with pytest.raises(aioqnn.BackendNotFoundError, match=r"\(3, 1, 0\)"):
        libraries.Library("libQnnHtp.so")


@pytest.mark.parametrize("soc", [60, "60", "sc8380xp", "Snapdragon X Elite", "x-elite"])
def test_soc_names(soc):
    assert socs.soc_name(socs.soc_number(soc)) == "SC8380XP"


@pytest.mark.parametrize("soc", ["SM865O", 0, -1, True, 6.0, ""])
def test_unknown_socs(soc):
    with pytest.raises(aioqnn.InputError, match="is not a SoC"):
        socs.soc_number(soc)
