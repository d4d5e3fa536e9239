"""Reads the frames of an audio file with PyAV, and makes one channel of them at one rate.

Importing it needs PyAV. Every function here blocks.
"""

from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from av.container import InputContainer

from ..errors import InputError

#: Seconds. A shorter loss cannot hold a word, and a shorter gap is no pause.
_BRIEF = 0.1
#: Bytes. A container puts fewer than these between one packet and the next.
_MOST_HEADER = 400
#: With FFmpeg's own filter of 32 taps, audio at a lower rate gets a mirror image of its highest
#: tones. Whisper can hear that, and then gives other words than for the same sound at 16 kHz.
_UPSAMPLING = {"filter_size": "128"}
_COPY_AGAIN = "Copy it again, or convert what is left to WAV."


def frames_of(container: InputContainer, label: str) -> Iterator[tuple[float, av.AudioFrame]]:
    """Decode the first audio stream of `container`. Yield each frame after the pause before it.

    A pause is the seconds for which the recorder wrote nothing, and is 0 as a rule. FFmpeg passes
    over damaged bytes without an error, which leaves the same gap in the frames' times. If bytes
    were passed over, or a FLAC is shorter than it states, this raises `InputError`, in which
    `label` names the file.
    """
    end = None  # of the last frame, in seconds
    position = read = passed_over = 0  # bytes; the packets of one Ogg page share a position
    decoded = 0.0  # seconds
    for packet, frames in _packets(container):
        if packet.pos is not None and packet.pos > position:
            passed_over, position, read = packet.pos - position - read, packet.pos, 0
        read += packet.size
        for frame in frames:
            gap = 0.0 if end is None or frame.time is None else frame.time - end
            if end is not None and gap > _BRIEF and passed_over > _MOST_HEADER:
                raise _lost(label, end, end + gap)
            decoded += (length := frame.samples / frame.sample_rate)
            end = None if frame.time is None else frame.time + length
            yield gap if gap > _BRIEF else 0.0, frame
    # Only FLAC, and WebM of sound alone, are sure to state their length rightly.
    stated, kind = (container.duration or 0) / av.time_base, container.format.name
    if kind == "flac" and decoded < stated - 0.01:
        raise InputError(
            f"{label} is damaged or cut short: only {decoded:.1f} of its {stated:.1f} seconds can "
            f"be decoded. {_COPY_AGAIN}"
        )
    is_rest_unread = (container.size or 0) - position - read > _MOST_HEADER
    is_webm = "webm" in kind and len(container.streams) == 1
    if is_webm and is_rest_unread and end is not None and stated - end > _BRIEF:
        raise _lost(label, end, stated)


def _packets(container: InputContainer) -> Iterator[tuple["av.Packet[Any]", list[av.AudioFrame]]]:
    """Yield each packet of the first audio stream of `container`, with its decoded frames.

    An invalid packet raises PyAV's error, except in an MP3. There, padding at the end is invalid,
    and so is the header where two files were joined. So those give no frames, unless enough come in
    a row to hold a word.
    """
    stream, invalid = container.streams.audio[0], 0
    for packet in container.demux(stream):
        try:
            frames, invalid = packet.decode(), 0
        except av.InvalidDataError:
            frames, invalid = [], invalid + packet.size
            if container.format.name != "mp3" or invalid * 8 > (stream.bit_rate or 0) * _BRIEF:
                raise
        yield packet, frames


def _lost(label: str, start: float, end: float) -> InputError:
    """The error for the file `label`, whose sound from `start` to `end` seconds is unreadable."""
    return InputError(
        f"{label} has no sound that can be read from {start:.1f} to {end:.1f} seconds, and may be "
        f"damaged. {_COPY_AGAIN}"
    )


class Mixer:
    """Collects audio frames as one channel of int16 at `rate`, in which all channels count alike.

    FFmpeg's own mix would leave out a channel that it takes for a subwoofer's, as it does the third
    of three. The frames' rate and channels may change, as they do where two files were joined.
    """

    def __init__(self, rate: int) -> None:
        self._rate, self._samples = rate, bytearray()
        self._resampler: av.AudioResampler | None = None
        self._kind: tuple[int, str, str] | None = None  # of the frames that the resampler takes

    def add(self, frame: av.AudioFrame) -> None:
        kind = frame.sample_rate, frame.layout.name, frame.format.name
        if kind != self._kind:
            self._resample(None)
            options = _UPSAMPLING if frame.sample_rate < self._rate else None
            self._resampler = av.AudioResampler("s16", rate=self._rate, options=options)
            self._kind = kind
        self._resample(frame)

    def add_silence(self, seconds: float) -> None:
        self._samples.extend(bytes(2 * round(seconds * self._rate)))

    def finish(self) -> bytearray:
        """Give all the samples. Add nothing afterwards."""
        self._resample(None)
        return self._samples

    def _resample(self, frame: av.AudioFrame | None) -> None:
        """Store the samples of `frame`, or for None those that the resampler has held back."""
        for made in self._resampler.resample(frame) if self._resampler else ():
            count = made.layout.nb_channels
            codes = np.frombuffer(memoryview(made.planes[0]), np.int16, made.samples * count)
            mixed = codes.reshape(-1, count) @ np.full(count, 1 / count, np.float32)
            self._samples.extend(mixed.round().astype(np.int16).data)
