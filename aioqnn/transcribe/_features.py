"""Computes the log-mel spectrogram that Whisper's encoder takes, and tells silence from sound."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .._model.arrays import Array
from ._audio import RATE

HOP = 160  # samples from one frame to the next
_FFT = 400
_BLOCK = 250  # frames at a time, which keeps the work in the processor's cache
#: Filters at a time. Each covers few frequencies, so the products are small, and BLAS does them
#: without waking its threads, which would then spin on every core.
_BAND = 8
_LEAST_POWER = 1e-10
_DECADES = 8  # of power that are kept below the window's peak
#: The RMS of the loudest frame, -66 dB from full scale, under which nothing can be heard.
_SILENCE = 5e-4
#: The loudest frame's RMS over a quiet one's. It is 1 to 3 for white, pink and brown noise.
_STEADY = 4


class LogMel:
    """Computes Whisper's log-mel spectrogram, with `mels` filters and `frames` frames of 10 ms.

    Call it with audio samples to get their spectrogram. The `window` attribute is how many samples
    the frames cover, which is 30 seconds as a rule.
    """

    def __init__(self, mels: int, frames: int) -> None:
        self._mels, self._frames, self._bands = mels, frames, _bands(_mel_filters(mels) * _FFT**2)
        self.window = frames * HOP
        self._hann = np.hanning(_FFT + 1)[:-1].astype(np.float32)

    def __call__(self, samples: Array, *, is_first: bool = True) -> Array:
        """Give the float32 ``(1, mels, frames)`` spectrogram of a window of 16 kHz `samples`.

        `is_first` says whether they start the recording. A short first window is padded with
        silence, and a later one with features of zero. That is how transformers pads them, and the
        padding can change a word.
        """
        half, padded = _FFT // 2, np.zeros(self.window + _FFT, np.float32)
        padded[half : half + len(samples)] = samples
        padded[:half] = padded[_FFT:half:-1]
        padded[-half:] = padded[-half - 2 : -_FFT - 2 : -1]
        heard = min(-(-(len(samples) + half) // HOP), self._frames)  # the other frames hold zeros
        frames = sliding_window_view(padded, _FFT)[::HOP][:heard]
        mel = np.zeros((self._mels, self._frames), np.float32)
        for start in range(0, heard, _BLOCK):
            # NumPy transforms float32 in float64 unless it has a scale to apply.
            spectrum = np.fft.rfft(frames[start : start + _BLOCK] * self._hann, norm="forward")
            power = np.abs(spectrum).T ** 2
            for rows, bins, filters in self._bands:
                np.matmul(filters, power[bins], out=mel[rows, start : start + len(spectrum)])
        np.maximum(mel, max(mel.max() / 10**_DECADES, _LEAST_POWER), out=mel)
        features: Array = np.log10(mel, out=mel)[None]
        features += 4
        features /= 4
        if not is_first:
            features[..., len(samples) // HOP :] = 0
        return features


def is_silent(samples: Array) -> bool:
    """Whether no part of the audio is loud enough to hear. Whisper makes up words for silence."""
    # A block at a time, since speech is found in the first few seconds as a rule.
    size = _BLOCK * _FFT
    blocks = (samples[start : start + size] for start in range(0, len(samples), size))
    return all(_loudness(block).max(initial=0) <= _SILENCE for block in blocks)


def is_steady(samples: Array) -> bool:
    """Whether the audio stays about equally loud, as a fan or a hum does and speech does not.

    It does if the RMS of its loudest 25 ms is under `_STEADY` times the 10th percentile of all of
    them. The `samples` must last at least 25 ms.
    """
    loudness = _loudness(samples)
    return bool(loudness.max() < _STEADY * np.percentile(loudness, 10))


def _loudness(samples: Array) -> Array:
    """The RMS of each whole 25 ms of the audio, after any constant offset is taken away."""
    return np.asarray(samples[: len(samples) // _FFT * _FFT].reshape(-1, _FFT).std(axis=1))


def _bands(filters: Array) -> list[tuple[slice, slice, Array]]:
    """Split a matrix of mel filters into small groups, each cut to the frequencies that it covers.

    `filters` has a row for each filter and a column for each frequency bin. The result has a tuple
    for each group: the slice of its rows, the slice of its columns, and the weights in those.
    Multiplying by the groups is less work than by the whole matrix, which is mostly zeros.
    """
    bands = []
    for first in range(0, len(filters), _BAND):
        rows = slice(first, first + _BAND)
        covered = np.flatnonzero(filters[rows].any(axis=0))
        bins = slice(min(covered, default=0), max(covered, default=0) + 1)
        bands.append((rows, bins, filters[rows, bins].copy()))
    return bands


def _mel_filters(count: int) -> Array:
    """Make Whisper's `count` mel filters, with a row for each and a column for each frequency bin.

    They are triangles of equal area on Slaney's scale, which is linear up to 1 kHz and logarithmic
    above.
    """
    knee, step = 15, np.log(6.4) / 27
    mels = np.linspace(0, knee + np.log(RATE / 2 / 1000) / step, count + 2)
    edges = 1000 * np.where(mels < knee, mels / knee, np.exp((mels - knee) * step))
    low, peak, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    bins = np.fft.rfftfreq(_FFT, 1 / RATE)
    triangles = np.minimum((bins - low) / (peak - low), (high - bins) / (high - peak))
    return np.asarray(np.maximum(triangles, 0) * 2 / (high - low), np.float32)
