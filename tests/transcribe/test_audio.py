import io
import os
import struct
import sys
import tracemalloc
import wave
from pathlib import Path

import av
import numpy as np
import pytest

import aioqnn
from aioqnn.transcribe import _audio
from aioqnn.transcribe._audio import as_float, samples_of
from aioqnn.transcribe._features import LogMel, is_silent
from tests.support.needs import linux

from .conftest import recording
from .whispers import log_mel, sound


def test_a_wav_at_16_khz_keeps_every_sample(tmp_path):
    codes = np.random.default_rng(0).integers(-32768, 32768, 5000).astype("<i2")
    with wave.open(str(path := tmp_path / "é: 1.wav"), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(codes.tobytes())
    for given in (path, str(path), path.read_bytes(), memoryview(path.read_bytes())):
        np.testing.assert_array_equal(as_float(samples_of(given)), codes / 32768)


@pytest.mark.parametrize(
    ("rate", "form", "codec", "channels", "error"),
    [
        (8_000, "wav", "pcm_s16le", 1, 0.02),
        (22_050, "wav", "pcm_f32le", 2, 0.01),
        (44_100, "flac", "flac", 2, 0.01),
        (48_000, "wav", "pcm_s24le", 2, 0.01),
        (44_100, "mp3", "mp3", 2, 0.1),
        (48_000, "webm", "libopus", 1, 0.1),
    ],
)
def test_each_rate_and_format_gives_the_same_samples(rate, form, codec, channels, error):
    expected = sound(1)
    actual = as_float(samples_of(recording(sound(1, rate=rate), rate, form, codec, channels)))
    assert abs(len(actual) - len(expected)) <= 16
    assert np.std(actual[:15_900] - expected[:15_900]) < error * expected.std()


@pytest.mark.parametrize("rate", [8_000, 11_025])
def test_a_low_rate_gets_no_mirror_image_of_its_highest_tones(rate):
    def tone(rate_of_samples):
        time = np.arange(rate_of_samples) / rate_of_samples
        return np.float32(0.5 * np.sin(2 * np.pi * (rate / 2 - 200) * time) * np.hanning(len(time)))

    actual = as_float(samples_of(recording(tone(rate), rate)))
    np.testing.assert_allclose(actual, tone(16_000), atol=0.005)  # an image adds 0.2


def test_a_wav_file_in_an_unknown_codec_says_so():
    data = bytearray(recording(sound(1)))
    data[20:22] = b"\x99\x77"
    with pytest.raises(aioqnn.InputError, match=r"WAV.*Decoder not found"):
        samples_of(data)


def test_a_rate_past_the_limit_is_refused():
    data = bytearray(recording(sound(1)))
    data[24:28] = (100_000_001).to_bytes(4, "little")
    with pytest.raises(aioqnn.InputError, match="100,000,001 samples a second"):
        samples_of(data)
    assert len(samples_of(recording(sound(0.1, rate=768_000), 768_000))) == 1600


def test_what_is_too_high_for_16_khz_is_removed_and_does_not_fold_down():
    whistle = np.float32(0.5 * np.sin(2 * np.pi * 13_000 * np.arange(48_000) / 48_000))
    assert as_float(samples_of(recording(whistle, 48_000))).std() < 0.005


def test_tags_that_are_not_utf8_do_no_harm():
    plain = recording(sound(1), form="mp3", codec="mp3")
    tag = b"TAG" + "Café".encode("latin-1").ljust(125, b"\0")
    assert len(samples_of(plain + tag)) >= len(samples_of(plain))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.wav", b"", "is empty"),
        ("a.mid", b"MThd\0\0\0\6\0\0\0\1\0\x60", r"is a \.mid file, and holds no audio"),
        ("a.wav", b"<!DOCTYPE html><title>Not found</title>", "damaged, or in another format"),
        ("a.ppm", b"P6\n1 1\n255\nabc", "has no sound: its format is .*ppm"),
    ],
)
def test_another_format_is_named(tmp_path, name, content, words):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(aioqnn.InputError, match=words):
        samples_of(path)


def test_a_damaged_file_is_refused():
    data = bytearray(recording(sound(2), form="flac", codec="flac"))
    data[12_000:13_000] = bytes(1000)
    with pytest.raises(
        aioqnn.InputError, match=r"damaged or cut short: only 1\.\d of its 2\.0 seconds"
    ):
        samples_of(data)


@pytest.mark.parametrize(
    ("form", "codec", "share"),
    [
        *(("webm", "libopus", share) for share in (0.2, 0.9)),
        *(("ogg", "libopus", 0.5), ("mp3", "mp3", 0.5), ("adts", "aac", 0.5), ("ipod", "aac", 0.5)),
    ],
)
@pytest.mark.parametrize("size", [2500, 3000, 3300])
def test_damage_that_could_hide_words_is_never_passed_over(form, codec, share, size):
    data = bytearray(recording(sound(8, rate=16_000), 16_000, form, codec))
    assert len(samples_of(data)) == pytest.approx(128_000, abs=2048)
    at = int(len(data) * share)
    data[at : at + size] = bytes(size)
    with pytest.raises(aioqnn.InputError, match="may be damaged"):
        samples_of(data)


@pytest.mark.parametrize(
    ("form", "codec"), [("mp3", "mp3"), ("adts", "aac"), ("mpegts", "aac"), ("webm", "libopus")]
)
def test_a_file_that_was_cut_short_is_read_as_far_as_it_goes(form, codec):
    data = recording(sound(4), 16_000, form, codec)
    whole = samples_of(data)
    for size in np.linspace(0.5, 0.9, 5) * len(data):
        part = samples_of(data[: int(size)])
        assert len(part) / len(whole) == pytest.approx(size / len(data), abs=0.12)
        np.testing.assert_array_equal(part[:-2048], whole[: len(part) - 2048])


def test_ogg_files_of_different_quality_that_were_joined_keep_their_sound():
    # Two of `sox -n -r 16000 -C QUALITY a.ogg synth 0.5 sine 440 vol 0.3`, at 10 and at -1.
    samples = as_float(samples_of(Path(__file__).with_name("samples") / "joined.ogg"))
    assert len(samples) == pytest.approx(16_000, abs=500)
    for half in samples[:7000], samples[-7000:]:
        assert half.std() == pytest.approx(0.3 / np.sqrt(2), rel=0.05)


def test_a_stream_that_begins_late_does_no_harm():
    def broadcast(tracks, seconds):
        with av.open(file := io.BytesIO(), "w", "mpegts") as container:
            for stream in [container.add_stream("mp2", 16_000, layout="mono") for _ in tracks]:
                frame = av.AudioFrame.from_ndarray(sound(seconds)[None], "flt", "mono")
                frame.sample_rate, frame.pts = 16_000, 0
                container.mux([*stream.encode(frame), *stream.encode(None)])
        return file.getvalue()

    samples = samples_of(broadcast("a", 30) + broadcast("ab", 1) + broadcast("a", 20))
    assert len(samples) / 16_000 == pytest.approx(51, abs=0.5)


def test_a_second_half_of_zeros_is_no_cut():
    data = recording(sound(6), 16_000, "adts", "aac")
    with pytest.raises(aioqnn.InputError, match="may be damaged"):
        samples_of(data[: len(data) // 2].ljust(len(data), b"\0"))


def test_scattered_damage_in_an_mp3_is_refused():
    data = bytearray(recording(sound(4, rate=44_100), 44_100, "mp3", "mp3"))
    for at in range(2000, len(data), 2000):
        data[at : at + 300] = bytes(300)
    with pytest.raises(aioqnn.InputError, match="may be damaged"):
        samples_of(data)


def test_a_videos_pauses_keep_their_length():
    pictures = np.random.default_rng(0).integers(0, 256, (6, 64, 64, 3), np.uint8)
    with av.open(file := io.BytesIO(), "w", "matroska") as container:
        audio = container.add_stream("pcm_f32le", 16_000, layout="mono")
        video = container.add_stream("ffv1", 1, width=64, height=64)
        for second, picture in enumerate(pictures):
            container.mux(video.encode(av.VideoFrame.from_ndarray(picture)))
            if second in (1, 4):
                frame = av.AudioFrame.from_ndarray(sound(1)[None], "flt", "mono")
                frame.sample_rate, frame.pts = 16_000, second * 16_000
                container.mux(audio.encode(frame))
    expected = np.concatenate([np.zeros(16_000), sound(1), np.zeros(32_000), sound(1)])
    np.testing.assert_allclose(as_float(samples_of(file.getvalue())), expected, atol=1e-4)


def test_mp3_files_that_were_joined_or_padded_are_read_whole():
    kinds = [(44_100, 2), (44_100, 2), (8_000, 1), (48_000, 1)] * 3
    parts = [recording(sound(1, rate=rate), rate, "mp3", "mp3", count) for rate, count in kinds]
    samples = as_float(samples_of(b"".join(parts) + bytes(3000)))
    assert np.sum(samples**2) == pytest.approx(len(parts) * np.sum(sound(1) ** 2), rel=0.15)
    assert 12 <= len(samples) / 16_000 < 13.5  # each encoder adds some silence


@pytest.mark.parametrize("count", [2, 3, 6, 8, 9])
def test_every_channel_counts_alike(count):
    codes = np.random.default_rng(count).integers(-30_000, 30_000, (1000, count), np.int16)
    with wave.open(file := io.BytesIO(), "wb") as tracks:
        tracks.setparams((count, 2, 16_000, 0, "NONE", ""))
        tracks.writeframes(codes.tobytes())
    np.testing.assert_allclose(samples_of(file.getvalue()), codes.mean(axis=1), atol=0.51)


def test_a_playlist_cannot_read_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(recording(sound(1)))
    with pytest.raises(aioqnn.InputError, match="holds no audio"):
        samples_of(b"ffconcat version 1.0\nfile private.wav\n")


@linux("named pipes")
def test_what_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, words in (("pipe", "not a regular"), ("", "not a regular"), ("gone", "No such file")):
        with pytest.raises(aioqnn.InputError, match=words):
            samples_of(tmp_path / name)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (np.zeros(9, np.int16), "divide int16 by 32768"),
        (np.float32([0, -9000]), "divide them by 32768"),
        (np.float32([0, np.nan]), "NaN"),
        (np.zeros((9, 2), np.float32), "one channel"),
        (np.broadcast_to(np.float32(0), 7 * 3600 * 16_000), "over 6 hours"),
        ([0.1, 0.2], "is a list"),
    ],
)
def test_bad_samples_are_refused(given, words):
    with pytest.raises(aioqnn.InputError, match=words):
        samples_of(given)


def test_a_small_file_of_many_hours_is_refused_before_it_is_decoded():
    with wave.open(file := io.BytesIO(), "wb") as slow:
        slow.setparams((1, 2, 1, 0, "NONE", ""))  # one sample a second
        slow.writeframes(bytes(200_000))
    tracemalloc.start()
    try:
        with pytest.raises(aioqnn.InputError, match="over 6 hours"):
            samples_of(file.getvalue())
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_the_limit_holds_where_a_header_gives_no_length(monkeypatch):
    data = bytearray(recording(sound(2), form="flac", codec="flac"))
    data[22:26] = struct.pack(">I", 0)  # the count of samples
    monkeypatch.setattr(_audio, "MAX_HOURS", 1 / 3600)
    with pytest.raises(aioqnn.InputError, match="hours long"):
        samples_of(data)


def test_a_file_that_is_too_large_is_refused(monkeypatch):
    monkeypatch.setattr(_audio, "MAX_BYTES", 1000)
    with pytest.raises(aioqnn.InputError, match="GiB"):
        samples_of(recording(sound(1)))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(aioqnn.UnsupportedError, match=r"\[transcribe\]"):
        samples_of(b"RIFF")


@pytest.mark.parametrize(("mels", "count"), [(80, 48_000), (80, 47_900), (128, 20_001), (80, 1)])
def test_features_are_whispers(mels, count):
    samples = (sound(3) + np.random.default_rng(0).normal(0, 0.01, 48_000))[:count]
    actual = LogMel(mels, 300)(np.float32(samples))
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, log_mel(samples, mels, 300), atol=1e-3)


def test_silence_is_told_from_one_quiet_word():
    hiss = np.float32(np.random.default_rng(0).normal(0.2, 1e-4, 480_000))  # with an offset
    assert is_silent(hiss)
    hiss[-4000:] += sound(0.25) / 100
    assert not is_silent(hiss)
