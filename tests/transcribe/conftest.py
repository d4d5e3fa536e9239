import asyncio
import io

import av
import numpy as np
import pytest

import aioqnn
from tests.conformance.fixtures import conformance  # noqa: F401

from . import whispers


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    """optimum's layout. It is shared: copy what you change."""
    return whispers.write_export(tmp_path_factory.mktemp("export"))


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """AI Hub's layout. It is shared too."""
    return asyncio.run(whispers.write_compiled(tmp_path_factory.mktemp("compiled")))


@pytest.fixture(scope="session")
def reference(export):
    return whispers.Reference(export)


@pytest.fixture
async def whisper(compiled):
    async with aioqnn.open_transcriber(compiled) as whisper:
        yield whisper


def recording(samples, rate=16_000, form="wav", codec="pcm_s16le", channels=1):
    """The bytes of an audio file in which every channel holds these float samples."""
    layout, file = "mono" if channels == 1 else "stereo", io.BytesIO()
    with av.open(file, "w", form) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.tile(samples, (channels, 1)), "fltp", layout)
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
