"""What no backend here can run, checked on its way in: by Qualcomm's Saver, or the journal."""

import _thread
import os
import re

import numpy as np
import pytest

import aioqnn
from aioqnn._qnn.library import open_library
from aioqnn.options import DspOptions, GpuOptions, HtaOptions
from tests.conformance.controller import until
from tests.product.processes import python
from tests.support import graphs, needs
from tests.support.needs import ROOT
from tests.support.threads import end_idle

SAVED = """
import asyncio, numpy as np, aioqnn
from aioqnn import Quantization

async def main():
    async with aioqnn.Backend("saver") as backend:
        b = (await backend.create_context()).builder("g")
        x = b.input("x", (2, 3), np.uint8, quantization=Quantization(0.5, 3))
        w = b.constant("w", np.int8([[11, 12]]), quantization=Quantization([0.5, 2], [0, 1], -1))
        params = {"flag": True, "count": 7, "shift": -2, "gain": 0.25, "small": np.uint16(9)}
        params |= {"mode": "fast", "order": [5, 6]}
        y = b.output("y", (3, 2), np.float16)
        b.node("Odd", [x, w, None], y, name="n", package="mine", params=params)
        await b.finalize()

asyncio.run(main())
"""


def test_qualcomms_saver_reads_a_node_as_we_meant_it(tmp_path):
    done = python("-c", SAVED, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    source = (tmp_path / "saver_output" / "saver_output.c").read_text()
    calls = re.findall(r"interface\.((?:tensor|graph|context|backendValidate)\w+)", source)
    assert calls == [
        *("contextCreate", "backendValidateOpConfig", "graphCreate"),
        *["tensorCreateGraphTensor"] * 5,
        *("graphAddNode", "graphFinalize", "contextFree"),
    ]
    added = re.sub(r"\(Qnn_\w+\)|context_0_\w+", "", source[source.rindex("CreateGraphTensor") :])
    for expected in (
        '{"n", "mine", "Odd", 7, , 3, , 1, }',
        "{1288, .bool8Value = 1}",
        "{306, .uint32Value = 7}",
        "{50, .int32Value = -2}",
        "{562, .floatValue = 0.25}",
        "{278, .uint16Value = 9}",
        ".stringValue = fast}",
        '{1, "order", .tensorParam',
        '.v1.id, "x", 0, 0, 1032, , 2,',  # an input of unsigned 8-bit codes, of rank 2
        ".scaleOffsetEncoding = {0.5, -3}",
        '.v1.id, "w", 4, 0, 776, , 2,',  # a constant of signed ones
        "{{0.5, 0}, {2, -1}}",
        "= {1, 2, }",  # along axis 1, two pairs
        '", 5, 0, 562,',  # the input that is left out
        '.v1.id, "y", 1, 0, 534, , 2,',
    ):
        assert expected in added
    data = (tmp_path / "saver_output" / "params.bin").read_bytes()
    assert data.endswith(np.uint32([5, 6]).tobytes() + bytes([11, 12]))


@pytest.mark.parametrize(
    "options, call, expected",
    [
        (GpuOptions(weight_sharing=True), "backendCreate", ["03"]),
        (GpuOptions(performance_hint="normal"), "contextCreate", ["000000000000000001"]),
        (GpuOptions(precision="float16", queue_recording=False), "graphCreate", ["01000000000001"]),
        (
            DspOptions(architecture=66, fold_relu=False),
            "backendCreate",
            ["0300000042", "0000000001"],
        ),
        (DspOptions(encoding="dynamic"), "graphCreate", ["0200000001"]),
        (HtaOptions(fold_relu=False), "backendCreate", ["01"]),
        (HtaOptions(finalize_retries=2), "graphCreate", ["010000000200000000000040"]),
    ],
    ids=str,
)
async def test_other_backends_options_reach_their_call(conformance, options, call, expected):
    open_library(conformance.path).name = options._backend
    conformance.fail(call, 1004)  # the HTP behind it would misread them
    with pytest.raises(aioqnn.QnnError, match="1004"):
        async with aioqnn.Backend(conformance.path, options=options) as backend:
            await graphs.add(await backend.create_context())
    [entry] = [entry for entry in conformance.journal() if 0 in dict(entry.configs)]
    assert entry.function == call
    assert [data.rstrip(b"\0").hex() for _, data in entry.configs] == expected


# The builder refuses such tensors, and the CPU backend crashes when it frees them.
DYNAMIC = """
import asyncio, os, sys, aioqnn
from aioqnn._qnn import nodes
from tests.support import graphs

def write_dynamic(struct, tensor, write=nodes.write_tensor):
    keep = [*write(struct, tensor), nodes.ffi.new("uint8_t[]", [1])]
    if tensor.name in ("x", "y"):
        struct.version, struct.v2.isDynamicDimensions = 2, keep[-1]
    return keep

async def main():
    async with aioqnn.Backend(sys.argv[1]) as backend:
        context = await backend.create_context()
        await graphs.add(context)
        await context.save(sys.argv[2])
        os._exit(0)

nodes.write_tensor = write_dynamic
asyncio.run(main())
"""


async def test_a_binary_with_dynamic_dimensions_is_refused(cpu, tmp_path):
    done = python("-c", DYNAMIC, cpu.info.path, tmp_path / "any.bin", cwd=ROOT)
    assert done.returncode == 0, done.stderr
    with pytest.raises(aioqnn.UnsupportedError, match='"x" of any has dynamic dimensions'):
        await cpu.load(tmp_path / "any.bin")


@needs.linux("/proc")
async def test_cycles_of_composing_and_loading_leave_nothing(conformance, tmp_path):
    def in_use():
        end_idle()
        return conformance.live(), _thread._count(), len(os.listdir("/proc/self/fd"))

    async with aioqnn.Backend(conformance.path) as backend:
        handles, threads, descriptors = in_use()
        for _ in range(20):
            async with await backend.create_context() as context:
                await graphs.add(context)
                await context.save(tmp_path / "add.bin")
            await (await backend.load(tmp_path / "add.bin")).aclose()
        await until(lambda: in_use()[1] <= threads)
        assert in_use()[0] == handles and in_use()[2] <= descriptors
