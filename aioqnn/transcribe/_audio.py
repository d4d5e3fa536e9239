"""Turns an audio file, its bytes or an array into mono samples at 16 kHz.

Every function here blocks.
"""

import io
import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

import numpy as np

from .._model.arrays import Array
from .._words import needs_extra
from ..errors import InputError, UnsupportedError

if TYPE_CHECKING:
    from av.container import InputContainer

#: A file's path, its bytes, or float samples at 16 kHz.
Audio: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | Array"

RATE = 16_000
MAX_HOURS = 6
MAX_BYTES = 4 << 30  # as much as a WAV file holds
MAX_RATE = 768_000  # the resampler's memory grows with the rate, to gigabytes for a damaged header

_FULL_SCALE = 32_768
#: Float samples may pass 1 after a filter or a mix. Past this, they are a file's integers.
_MAX_PEAK = 16
_CONVERT = "Convert it to WAV, FLAC or MP3."


def samples_of(audio: Audio) -> Array:
    """Give a recording's mono samples at 16 kHz, or raise `InputError` if it is unfit.

    If `audio` is an array of floats, it must be at that rate already. It is checked, and is not
    copied. A file, given by its path or its bytes, is decoded and resampled to int16, which takes
    half the memory of float32. That needs PyAV, and raises `UnsupportedError` without it.
    """
    if isinstance(audio, np.ndarray):
        return _checked(audio)
    if isinstance(audio, bytes | bytearray | memoryview):
        _check_size(memoryview(audio).nbytes, "the audio")
        return _decode(io.BytesIO(audio), "the audio")
    if not isinstance(audio, str | os.PathLike):
        raise InputError(
            f"audio is a {type(audio).__name__}. Give a file's path, its bytes, or a NumPy array "
            "of float32 samples at 16 kHz."
        )
    path = Path(os.path.expanduser(audio))
    label = str(path)[:500]
    with ExitStack() as stack:
        try:
            if path.exists() and not path.is_file():  # opening a pipe would wait for its writer
                raise InputError(f"{label} is not a regular file. Give an audio file, or bytes.")
            file = stack.enter_context(path.open("rb"))
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"{label} cannot be read: {cause}. Check the path.") from None
        _check_size(os.fstat(file.fileno()).st_size, label)
        return _decode(file, label)


def as_float(samples: Array) -> Array:
    """Convert audio samples, which are int16 or floats, to float32.

    int16 is scaled to run from -1 to 1. Floats keep their values, and float32 is not copied.
    """
    if samples.dtype == np.int16:
        return np.asarray(np.multiply(samples, 1 / _FULL_SCALE, dtype=np.float32))
    return samples.astype(np.float32, copy=False)


def _checked(samples: Array) -> Array:
    """Give a user's array of samples as 1-D, or raise `InputError` if it is not valid audio.

    It must hold one channel of finite floats, and last at most `MAX_HOURS` at 16 kHz. Samples run
    from -1 to 1, and only a peak far past that is refused.
    """
    if samples.dtype.kind != "f":
        raise InputError(
            f"audio holds {samples.dtype}. Give float32 samples from -1 to 1 at 16 kHz: divide "
            "int16 by 32768."
        )
    if samples.ndim == 2 and 1 in samples.shape:  # as recorders give one channel
        samples = samples.reshape(-1)
    if samples.ndim != 1:
        raise InputError(
            f"audio has shape {samples.shape}. Give one channel of one recording, such as the "
            "mean over the channels' axis."
        )
    _check_length(len(samples) / RATE, "the audio")
    peak = np.maximum(samples.max(initial=0), -samples.min(initial=0))
    if not np.isfinite(peak):
        raise InputError("audio holds NaN or infinity. Give finite samples from -1 to 1.")
    if peak > _MAX_PEAK:
        raise InputError(
            f"audio reaches {peak:g}, and samples run from -1 to 1. If they were int16, divide "
            "them by 32768."
        )
    return samples


def _check_size(size: int, label: str) -> None:
    if not size:
        raise InputError(f"{label} is empty. Give a WAV, FLAC or MP3 file.")
    if size > MAX_BYTES:
        raise InputError(f"{label} is over {MAX_BYTES >> 30} GiB. Split it, or save it as FLAC.")


def _check_length(seconds: float, label: str) -> None:
    if seconds > MAX_HOURS * 3600:
        raise InputError(f"{label} is over {MAX_HOURS} hours long. Split it.")


def _decode(file: BinaryIO, label: str) -> Array:
    """Decode an open audio file to mono int16 at 16 kHz, with PyAV.

    A file that is damaged, too long or not audio raises `InputError`, in which `label` names it.
    Without PyAV this raises `UnsupportedError`.
    """
    try:
        import av
    except ImportError:
        raise UnsupportedError(needs_extra("reading audio files", "transcribe")) from None
    try:
        # With no protocol allowed, a playlist cannot make FFmpeg open another file or an address.
        container = av.open(
            file, "r", container_options={"protocol_whitelist": "none"}, metadata_errors="replace"
        )
    except (av.FFmpegError, OSError, ValueError):
        suffix = Path(label).suffix
        kind = f"is a {suffix} file, and " if suffix else ""
        raise InputError(
            f"{label} {kind}holds no audio that FFmpeg can read: it is damaged, or in another "
            f"format. {_CONVERT}"
        ) from None
    with container:
        try:
            return _read(container, label)
        except InputError:
            raise
        except (av.FFmpegError, OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(
                f"{label} is {container.format.long_name}, and cannot be decoded: {cause}. "
                f"It may be damaged. {_CONVERT}"
            ) from None


def _read(container: "InputContainer", label: str) -> Array:
    """Decode the first audio stream of `container`, a file open in PyAV, to mono int16 at 16 kHz.

    If it has no audio stream, is past `MAX_HOURS` or `MAX_RATE`, or is damaged so that sound is
    lost, this raises `InputError`, in which `label` names the file.
    """
    import av

    from ._frames import frames_of
    from ._mixer import Mixer

    if not container.streams.audio:
        raise InputError(
            f"{label} has no sound: its format is {container.format.long_name}. Give a recording."
        )
    _check_length((container.duration or 0) / av.time_base, label)
    mixer, seconds = Mixer(RATE), 0.0
    for pause, frame in frames_of(container, label):
        if frame.sample_rate > MAX_RATE:
            raise InputError(
                f"{label} has {frame.sample_rate:,} samples a second, and the limit is "
                f"{MAX_RATE:,}. Its header may be damaged. Save it again at 48 kHz or less."
            )
        # A header may not give the length, or give a wrong one.
        _check_length(seconds := seconds + pause + frame.samples / frame.sample_rate, label)
        mixer.add_silence(pause)  # so that the words' times are those of a player
        mixer.add(frame)
    return np.frombuffer(mixer.finish(), np.int16)
