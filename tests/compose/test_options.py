"""Options are checked when they are made, and become the bytes that QNN's ABI describes."""

import dataclasses
import json
import pickle
import struct
import subprocess
import sys

import numpy as np
import pytest

from aioqnn._qnn.abi import ffi
from aioqnn.errors import InputError, UnsupportedError
from aioqnn.options import (
    CpuOptions,
    CustomConfig,
    DspOptions,
    GpuOptions,
    HtaOptions,
    HtpOptions,
    OpPackage,
    Options,
    SpillFillGroup,
)
from aioqnn.options._settings import Settings
from tests.support import needs


def resolve(options, parent=None):
    return Settings.resolve(options._backend or "htp", options, parent)


def structs(options, level, api=(2, 40, 0)):
    settings = resolve(options)
    configs = {
        "backend": settings.backend_configs,
        "device": lambda: settings.device_configs(api, getattr(options, "soc", None)),
        "context": settings.context_configs,
        "load": lambda: settings.load_configs(0xABCD),
        "graph": settings.graph_configs,
    }[level]()
    assert {config.option for config in configs} <= {0}
    return [config.value for config in configs]


# The options, their level, QNN's names for the option and the union's member, and the bytes.
LAYOUTS = [
    (HtpOptions(vtcm_mb=8), "graph", "VTCM_SIZE_IN_MB", "vtcmSizeInMB", "03000000 00000000 08"),
    (HtpOptions(precision="float16"), "graph", "PRECISION", "precision", "02000000 00000000 01"),
    (
        HtpOptions(hvx_threads=6),
        "graph",
        "NUM_HVX_THREADS",
        "numHvxThreads",
        "06000000 00000000 06",
    ),
    (
        HtpOptions(optimization=3),
        "graph",
        "OPTIMIZATION",
        "optimizationOption",
        "01000000 00000000 03000000 00004040",
    ),
    (
        HtpOptions(weight_sharing=True),
        "context",
        "WEIGHT_SHARING_ENABLED",
        "weightSharingEnabled",
        "01000000 00000000 01",
    ),
    (
        HtpOptions(spill_fill=SpillFillGroup("llm", 2**32)),
        "load",
        "REGISTER_MULTI_CONTEXTS",
        "groupRegistration",
        "02000000 00000000 cdab000000000000 0000000001",
    ),
    (HtpOptions(architecture=73, device_id=1), "device", "ARCH", "arch", "01000000 01000000 49"),
    (
        HtpOptions(signed_process=True, device_id=2),
        "device",
        "SIGNEDPD",
        "useSignedProcessDomain",
        "02000000 02000000 01",
    ),
    (CpuOptions(use_qmx=True), "graph", "USE_QMX", "cpuGraphUseQmx", "02000000 00000000 01"),
    (
        GpuOptions(tuning=True),
        "backend",
        "ENABLE_TUNING_MODE",
        "enableTuningMode",
        "00000000 00000000 01",
    ),
    (
        GpuOptions(weight_sharing=True),
        "backend",
        "WEIGHT_SHARING_ENABLED",
        "weightSharingEnabled",
        "03000000 00000000 01",
    ),
    (
        GpuOptions(performance_hint="low"),
        "context",
        "PERF_HINT",
        "perfHint",
        "00000000 00000000 02",
    ),
    (DspOptions(architecture=66), "backend", "ARCH", "arch", "03000000 42"),
    (
        DspOptions(signed_process=True),
        "backend",
        "USE_SIGNED_PROCESS_DOMAIN",
        "useSignedProcessDomain",
        "02000000 01",
    ),
    (
        DspOptions(fold_relu=False),
        "backend",
        "FOLD_RELU_ACTIVATION_INTO_CONV_OFF",
        "foldReluActivationIntoConvOff",
        "00000000 01",
    ),
    (
        DspOptions(optimization=2),
        "graph",
        "OPTIMIZATION",
        "optimizationOption",
        "01000000 03000000 00000040",
    ),
    (DspOptions(encoding="static"), "graph", "ENCODING", "encoding", "02000000 02"),
    (
        HtaOptions(finalize_retries=4),
        "graph",
        "OPTIMIZATION",
        "optimizationOption",
        "01000000 02000000 00008040",
    ),
    (
        HtaOptions(schedule_threshold=2),
        "graph",
        "OPTIMIZATION",
        "optimizationOption",
        "01000000 01000000 00000040",
    ),
]


@pytest.mark.parametrize("options, level, option, member, expected", LAYOUTS, ids=str)
def test_exact_bytes(options, level, option, member, expected):
    assert structs(options, level, (2, 32, 0)) == [bytes.fromhex(expected).ljust(128, b"\0")]


@pytest.mark.parametrize("options, level, option, member, expected", LAYOUTS, ids=str)
def test_those_bytes_follow_the_abi(options, level, option, member, expected):
    abi = json.loads((needs.public_folder("AIOQNN_ABI") / f"{options._backend}.json").read_text())
    prefix = f"Qnn{options._backend.title()}{level.replace('load', 'context').title()}"
    numbers = abi["enums"][f"{prefix}_ConfigOption_t"]
    offsets = {name: at for at, name, _ in abi["structs"][f"{prefix}_CustomConfig_t"]["fields"]}
    data = bytes.fromhex(expected)
    [number] = {number for name, number in numbers.items() if name.endswith(f"OPTION_{option}")}
    assert data[: offsets[member]] == number.to_bytes(offsets[member], "little")
    assert data[offsets[member]] != 0


def test_structs_without_an_option_field():
    gpu = GpuOptions(precision="hybrid", node_optimizations=False, queue_recording=True)
    assert structs(gpu, "graph")[0][:8].hex() == "0200000000010000"
    assert (
        structs(GpuOptions(memory_optimizations=False), "graph")[0][:8].hex() == "0300000001000000"
    )
    assert structs(HtaOptions(fold_relu=False), "backend")[0][:4].hex() == "01000000"
    assert structs(GpuOptions(), "graph") == []


def test_gpu_folders_are_pointed_at(tmp_path):
    options = GpuOptions(kernel_cache=tmp_path / "é", tuning_cache="tuned")
    for level, number, text in (("context", 2, bytes(tmp_path / "é")), ("backend", 1, b"tuned")):
        [data] = structs(options, level)
        option, pointer = struct.unpack_from("<I4xQ", data)
        assert (option, ffi.string(ffi.cast("char *", pointer))) == (number, text)


@pytest.mark.parametrize("api, offset", [((2, 32, 0), 4), ((2, 36, 0), 8), ((2, 40, 0), 8)])
def test_the_device_union_moved(api, offset):
    soc, architecture = structs(
        HtpOptions(soc="SM8650", architecture=75, device_id=1), "device", api
    )
    assert struct.unpack_from("<I", soc) + struct.unpack_from("<I", soc, offset) == (0, 57)
    assert struct.unpack_from("<II", architecture, offset) == (1, 75)


def test_weight_sharing_is_for_composing_and_spill_fill_for_loading():
    options = HtpOptions(weight_sharing=True, spill_fill=SpillFillGroup("a", 1))
    assert [data[0] for data in structs(options, "context")] == [1]
    assert [data[0] for data in structs(options, "load")] == [2]


def test_custom_configs_follow_the_named_ones():
    options = HtpOptions(vtcm_mb=2, custom=[CustomConfig("graph", bytearray(b"\x0c" * 200))])
    assert structs(options, "graph")[1:] == [b"\x0c" * 200]
    assert structs(options, "context") == []


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: HtpOptions(vtcm_mb=-1), "HtpOptions.vtcm_mb must be a whole number from 0 to 64"),
        (lambda: HtpOptions(vtcm_mb=8 << 20), "from 0 to 64"),
        (lambda: HtpOptions(vtcm_mb=2.5), "whole number"),
        (lambda: HtpOptions(optimization=4), "from 1 to 3"),
        (lambda: HtpOptions(optimization=True), "from 1 to 3"),
        (lambda: HtpOptions(hvx_threads=0), "from 1 to 8"),
        (lambda: HtpOptions(architecture="v73"), "one of 68, 69, 73"),
        (lambda: HtpOptions(precision="fp16"), "'float32', 'float16'"),
        (lambda: HtpOptions(performance="turbo"), "'burst'"),
        (lambda: HtpOptions(soc="SM865O"), 'Did you mean "SM8650"'),
        (lambda: HtpOptions(weight_sharing="no"), "True or False"),
        (lambda: HtpOptions(spill_fill=1024), "must be a SpillFillGroup"),
        (lambda: HtpOptions(graphs="decoder"), r"a list, such as \['decoder'\]"),
        (lambda: HtpOptions(graphs=[]), "at least one graph"),
        (lambda: HtpOptions(graphs=["a\0b"]), "no NUL"),
        (lambda: HtpOptions(custom=[b"raw"]), "must be a CustomConfig"),
        (lambda: SpillFillGroup("a", 0), "SpillFillGroup.size"),
        (lambda: CustomConfig("node", b"x"), "CustomConfig.level"),
        (lambda: CustomConfig("graph", "x"), "a struct's bytes"),
        (lambda: GpuOptions(performance_hint="burst"), "'high', 'normal', 'low'"),
        (lambda: DspOptions(architecture=75), "one of 65"),
        (lambda: HtaOptions(finalize_retries=-1), "from 0"),
        (lambda: OpPackage("a.so", ""), "interface_provider"),
        (lambda: Settings.resolve("htp", CpuOptions()), "htp backend takes .*HtpOptions"),
        (lambda: Settings.resolve("cpu", {"use_qmx": True}), "cpu backend takes .*CpuOptions"),
    ],
)
def test_bad_values_are_named(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_options_are_frozen_plain_values():
    options = HtpOptions(vtcm_mb=np.int64(4), graphs=["a", "a"], soc="Snapdragon X Elite")
    assert repr(options) == "HtpOptions(graphs=('a',), soc=60, vtcm_mb=4)"
    assert {options, dataclasses.replace(options)} == {options}
    assert pickle.loads(pickle.dumps(resolve(options))) == resolve(options)
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.vtcm_mb = 8
    with pytest.raises(TypeError, match="vtcm"):
        HtpOptions(vtcm=8)


def test_a_context_overrides_its_backend_field_by_field():
    raw = CustomConfig("graph", b"1")
    given = HtpOptions(soc=57, vtcm_mb=4, optimization=1, custom=[raw])
    backend = resolve(given)
    expected = HtpOptions(soc=57, vtcm_mb=4, optimization=3, custom=[raw])
    assert resolve(HtpOptions(optimization=3), backend).options == expected
    assert resolve(given, backend) == backend
    assert resolve(Options(graphs=["a"]), backend).options == dataclasses.replace(
        given, graphs=["a"]
    )


@pytest.mark.parametrize(
    "options",
    [HtpOptions(soc=60), HtpOptions(optrace=True), Options(custom=[CustomConfig("device", b"1")])],
)
def test_a_context_cannot_change_its_backend(options):
    with pytest.raises(InputError, match=r"applies to the whole backend.*Backend\(options="):
        resolve(options, resolve(HtpOptions(soc=57)))


def test_only_what_changes_a_binary_changes_the_key():
    plain = Settings.resolve("htp", None).compile_key()
    assert resolve(HtpOptions(performance="burst", graphs=["a"], core_id=0)).compile_key() == plain
    changes = [HtpOptions(vtcm_mb=2), HtpOptions(vtcm_mb=4), HtpOptions(architecture=75)]
    assert len({plain, *(resolve(options).compile_key() for options in changes)}) == 4


def test_options_for_the_onnx_compiler():
    assert resolve(
        HtpOptions(vtcm_mb=2, optimization=3, precision="float32")
    ).compile_options() == {
        "vtcm_mb": "2",
        "htp_graph_finalization_optimization_mode": "3",
        "enable_htp_fp16_precision": "0",
    }
    with pytest.raises(UnsupportedError, match=r"cannot set HtpOptions\.hvx_threads"):
        resolve(HtpOptions(hvx_threads=2)).compile_options()


def test_no_options_class_is_made_until_it_is_named():
    code = "import sys, aioqnn.options._settings; print('aioqnn.options._base' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
