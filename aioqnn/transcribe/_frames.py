"""Reads the frames of an audio file with PyAV, and notices where sound is missing.

FFmpeg passes over some damage without an error, and seconds of speech would vanish. Importing this
needs PyAV, and every function in it blocks.
"""

from collections.abc import Iterator

import av
from av.container import InputContainer

from .._tasks.workers import check_wanted
from ..errors import InputError

# FFmpeg's names for the containers.
_FLAC, _MP3, _OGG, _WEBM, _MP4 = "flac", "mp3", "ogg", "matroska,webm", "mov,mp4,m4a,3gp,3g2,mj2"
_MP3_TAGS = b"ID3", b"TAG", b"APETAGEX"
#: Seconds. A shorter gap between two frames holds no word.
_BRIEF = 0.1
#: Bytes. Ogg and WebM put fewer than these between one packet and the next.
_MOST_HEADER = 400
#: Bytes, as in AAC. A packet that starts further from the file's end was not cut short.
_LARGEST_PACKET = 8192
#: Seconds. A file that was cut short ends in part of a packet, which as a rule takes fewer bytes
#: than this much of the file does.
_MOST_PARTIAL = 0.5


def frames_of(container: InputContainer, label: str) -> Iterator[tuple[float, av.AudioFrame]]:
    """Decode the first audio stream of `container`. Yield each frame after the pause before it.

    A pause is the seconds for which a WebM or MP4 file has no sound, as when a video's sound starts
    late. It is 0 as a rule. If damage has cost sound, this raises PyAV's error, or `InputError`, in
    which `label` names the file.
    """
    kind, start = container.format.name, (container.start_time or 0) / av.time_base
    end, decoded = start, 0.0  # the time at which the last frame ends, and all frames' seconds
    packets = _Packets(container)
    for frame in packets.frames():
        time = end if frame.time is None else frame.time
        is_gap = time - end > _BRIEF
        if is_gap and kind in (_OGG, _WEBM) and packets.passed_over > _MOST_HEADER:
            raise _lost(label, f"from {end - start:.1f} to {time - start:.1f} seconds")
        yield time - end if is_gap and kind in (_WEBM, _MP4) else 0.0, frame
        decoded += (length := frame.samples / frame.sample_rate)
        end = time + length
    # Damage near the end leaves no later frame. Only these two formats state their length rightly.
    stated = (container.duration or 0) / av.time_base
    if kind == _FLAC and decoded < stated - 0.01:
        raise InputError(
            f"{label} is damaged or cut short: only {decoded:.1f} of its {stated:.1f} seconds can "
            "be decoded. Copy it again, or convert what is left to WAV."
        )
    is_whole = 0 < stated < packets.last_time + _MOST_PARTIAL  # a browser's file states no length
    if kind == _WEBM and not is_whole and packets.share_unread() * decoded > _MOST_PARTIAL:
        raise _lost(label, f"after {end - start:.1f} seconds")


def _lost(label: str, when: str) -> InputError:
    """The error for the file `label`, whose sound is unreadable at the times that `when` gives."""
    return InputError(
        f"{label} has no sound that can be read {when}, and may be damaged or cut short. Copy it "
        "again, or convert what is left to WAV."
    )


class _Packets:
    """Decodes the packets of a `container`, and counts the bytes that FFmpeg did not read.

    `passed_over` is the longest run of such bytes since the previous frame's packet, and
    `last_time` is the latest end of any stream's packet, in seconds.
    """

    def __init__(self, container: InputContainer) -> None:
        self._container = container
        self._position = 0  # of the last packet. Those of one Ogg page all have the page's
        self._read = 0  # the bytes of the packets at that position
        self._has_yielded = False  # a frame, since the position last changed
        self.passed_over = 0
        self.last_time = 0.0

    def share_unread(self) -> float:
        """The file's bytes after the last packet, as a share of those up to its end."""
        read = self._position + self._read
        return ((self._container.size or 0) - read) / max(read, 1)

    def frames(self) -> Iterator[av.AudioFrame]:
        """Yield the frames of the first audio stream.

        An invalid packet raises PyAV's error, unless it is the last, as in a file that was cut
        short. An MP3 may hold anything after its last frame, and tags where two files were joined.
        """
        stream, is_mp3 = self._container.streams.audio[0], self._container.format.name == _MP3
        decode, is_skipping, damage = stream.decode, False, None
        for packet in self._container.demux():
            check_wanted()
            self._count(packet)
            if packet.stream.index != stream.index:
                continue
            # Where two Ogg Vorbis files were joined, FFmpeg's decoder would give loud noise.
            if packet.has_sidedata("new_extradata") and stream.name == "vorbis":
                decoder = av.CodecContext.create("vorbis", "r")
                decoder.extradata = bytes(packet.get_sidedata("new_extradata"))
                decode = decoder.decode
            try:
                frames = decode(packet)
            except av.InvalidDataError as error:
                rest = (self._container.size or 0) - self._position
                if not is_mp3 and (is_skipping or rest > _LARGEST_PACKET):
                    raise
                is_tag = is_mp3 and bytes(packet).lstrip(b"\0").startswith(_MP3_TAGS)
                is_skipping, damage = True, damage if is_skipping or is_tag else error
                continue
            for frame in frames:
                if damage is not None and packet.size:
                    raise damage
                is_skipping, self._has_yielded = False, True
                yield frame
            # An empty packet ends each stream. PyAV fails on those of streams that began late.
            if not packet.size and packet.dts is None:
                return

    def _count(self, packet: av.Packet) -> None:  # type: ignore[type-arg]
        if packet.pos is not None and packet.pos > self._position:
            if self._has_yielded:
                self.passed_over, self._has_yielded = 0, False
            if self._position:  # the file's own header comes before the first packet
                self.passed_over = max(self.passed_over, packet.pos - self._position - self._read)
            self._position, self._read = packet.pos, 0
        self._read += packet.size
        if packet.pts is not None and packet.time_base:
            end = (packet.pts + (packet.duration or 0)) * packet.time_base
            self.last_time = max(self.last_time, float(end))
