"""Our declarations, against layouts and constants taken from Qualcomm's headers."""

import json
import re
import subprocess
from pathlib import Path

import pytest

import aioqnn
from aioqnn._qnn import discovery, socs, status, tensors
from aioqnn._qnn.abi import ffi
from tests.support.needs import program, public_folder

CORE = Path(aioqnn.__file__).parent / "_dispatch" / "c"


@pytest.fixture(scope="module")
def abi():
    merged = {"structs": {}, "enums": {}, "aliases": {}, "constants": {}}
    # HTP goes last: several backends give their own meaning to the same struct name.
    for file in sorted(public_folder("AIOQNN_ABI").glob("*.json"), key=lambda f: f.stem == "htp"):
        for part, entries in json.loads(file.read_text()).items():
            merged[part].update(entries)
    for members in merged["enums"].values():
        merged["constants"].update(members)
    return merged


def declared():
    return [name for name in ffi.list_types()[0] if name.startswith("Qnn")]


def offsets(abi, struct):
    return {name: offset for offset, name, _ in abi["structs"][struct]["fields"]}


def test_every_struct_has_qualcomms_size_and_offsets(abi):
    structs = [name for name in declared() if ffi.typeof(name).kind == "struct"]
    assert len(structs) > 30
    for name in structs:
        ours = {field: where.offset for field, where in ffi.typeof(name).fields if field[0] != "_"}
        assert ffi.sizeof(name) == abi["structs"][name]["size"], name
        assert ours.items() <= offsets(abi, name).items(), name


def width(abi, name):
    """The bytes that a C type takes as a parameter or field."""
    name = name.replace("const ", "").strip()
    if name.endswith(("*", ")")):
        return 8
    if name in abi["aliases"]:
        return width(abi, abi["aliases"][name])
    if name in abi["structs"]:
        return abi["structs"][name]["size"]
    return 4 if name in abi["enums"] else ffi.sizeof(name)


def test_every_field_and_parameter_has_qualcomms_width(abi):
    functions = 0
    for struct in (name for name in declared() if name in abi["structs"]):
        theirs = {name: kind for _, name, kind in abi["structs"][struct]["fields"]}
        for name, field in ffi.typeof(struct).fields:
            if field.type.kind == "primitive" and name[0] != "_":
                assert ffi.sizeof(field.type) == width(abi, theirs[name]), (struct, name)
            elif field.type.kind == "function":
                functions += 1
                parameters = re.search(r"\(\*\)\((.*)\)", abi["aliases"][theirs[name]])[1]
                widths = [width(abi, parameter) for parameter in parameters.split(",")]
                assert [ffi.sizeof(kind) for kind in field.type.args] == widths, name
    assert functions > 50


@pytest.mark.parametrize(
    "struct", ["QnnBackend", "QnnDevice", "QnnGraph", "QnnProfile", "QnnSignal"]
)
def test_every_config_has_the_layout_of_a_contexts(abi, struct):
    assert abi["structs"][f"{struct}_Config_t"]["size"] == 16
    assert set(offsets(abi, f"{struct}_Config_t").values()) == {0, 8}


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ("Qnn_TensorV1_t", "Qnn_TensorV2_t"),
        ("QnnSystemContext_GraphInfoV1_t", "QnnSystemContext_GraphInfoV2_t"),
        ("QnnSystemContext_GraphInfoV2_t", "QnnSystemContext_GraphInfoV3_t"),
        ("QnnSystemContext_BinaryInfoV1_t", "QnnSystemContext_BinaryInfoV2_t"),
    ],
)
def test_versions_that_we_read_alike_begin_alike(abi, first, later):
    assert offsets(abi, first).items() <= offsets(abi, later).items()


def test_constants(abi):
    constants = abi["constants"]
    assert {code: constants[f"QNN_{name}"] for code, (name, *_) in status.CODES.items()} == {
        code: code for code in status.CODES
    }
    listed = {name: number for name, number in socs.PARTS.items() if number <= 87}  # in API 2.32
    assert {name: constants[f"QNN_SOC_MODEL_{name}"] for name in listed} == listed
    for name, number in discovery.BACKEND_IDS.items():
        assert constants[f"QNN_BACKEND_ID_{name.upper()}"] == number
    for number, dtype in tensors.PLAIN_TYPES.items():
        kind, bits = re.fullmatch(r"(\D+)(\d*)", dtype).groups()
        assert constants[f"QNN_DATATYPE_{kind.upper()}_{bits or 8}"] == number
    for number, dtype in tensors.FIXED_POINT_TYPES.items():
        sign, bits = re.fullmatch(r"(u?)int(\d+)", dtype).groups()
        assert constants[f"QNN_DATATYPE_{sign.upper() or 'S'}FIXED_POINT_{bits}"] == number


def test_the_c_cores_own_structs(abi):
    tensor, event = offsets(abi, "Qnn_TensorV1_t"), offsets(abi, "QnnProfile_ExtendedEventDataV1_t")
    size = {name: struct["size"] for name, struct in abi["structs"].items()}
    file_name = offsets(abi, "QnnProfile_BackendOpaqueObject_t")["fileName"]
    expected = {
        "sizeof(aq_tensor)": size["Qnn_Tensor_t"],
        "offsetof(aq_tensor, memory_type)": 8 + tensor["memType"],
        "offsetof(aq_tensor, data)": 8 + tensor["clientBuf"],
        "sizeof(signal_config)": size["QnnSignal_Config_t"],
        "sizeof(plain_event)": size["QnnProfile_EventData_t"],
        "sizeof(extended_event)": size["QnnProfile_ExtendedEventData_t"],
        "offsetof(extended_event, unit)": 8 + event["unit"],
        "offsetof(extended_event, as.scalar.bits)": 8 + event["value"] + 8,
        "offsetof(extended_event, as.object.file_name)": 8 + event["value"] + file_name,
        "offsetof(extended_event, timestamp)": 8 + event["timestamp"],
        "offsetof(extended_event, identifier)": 8 + event["identifier"],
    }
    source = '#include "lanes.c"\n#include "events.c"\n' + "".join(
        f'_Static_assert({ours} == {theirs}, "");\n' for ours, theirs in expected.items()
    )
    command = [program("cc", "install a C compiler"), "-fsyntax-only", "-I", CORE, "-xc", "-"]
    compiled = subprocess.run(command, input=source, text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr
