"""Makes one channel at one rate from PyAV's audio frames. Importing it needs PyAV."""

import av
import numpy as np

#: With FFmpeg's own filter of 32 taps, audio at a lower rate gets a mirror image of its highest
#: tones. Whisper can hear that, and then gives other words than for the same sound at 16 kHz.
_UPSAMPLING = {"filter_size": "128"}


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
            if count > 1:
                mixed = codes.reshape(-1, count) @ np.full(count, 1 / count, np.float32)
                codes = mixed.round().astype(np.int16)
            self._samples.extend(codes.data)
