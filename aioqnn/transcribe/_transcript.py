"""`Transcript` and `Segment`, which a transcription gives, and their JSON, SRT and VTT forms."""

import dataclasses
import html
from typing import Any


@dataclasses.dataclass(frozen=True)
class Segment:
    """A phrase, with its `start` and `end` in seconds from the beginning of the recording.

    `text` starts with a space in languages that put one between words. `tokens` are the ids that
    the model chose, timestamps included.

    The other fields describe the window of up to 30 seconds that held the phrase, and have OpenAI's
    names. `seek` is the window's start in hundredths of a second, and `temperature` is the one that
    its tokens were chosen at. The text is doubtful if `avg_logprob`, the tokens' mean
    log-probability, is under -1, or if zlib's `compression_ratio` for it is over 2.4.
    `no_speech_prob` is the model's probability that nobody speaks.
    """

    start: float
    end: float
    text: str
    tokens: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    seek: int = dataclasses.field(default=0, repr=False, compare=False)
    temperature: float = dataclasses.field(default=0.0, repr=False, compare=False)
    avg_logprob: float = dataclasses.field(default=0.0, repr=False, compare=False)
    compression_ratio: float = dataclasses.field(default=0.0, repr=False, compare=False)
    no_speech_prob: float = dataclasses.field(default=0.0, repr=False, compare=False)


@dataclasses.dataclass(frozen=True)
class Transcript:
    """The words of a recording of `duration` seconds, with one of `segments` for each phrase.

    `text` joins them all. `language` is a code such as "en". It is None if it was to be detected
    and nobody speaks.
    """

    language: str | None
    duration: float
    segments: tuple[Segment, ...]

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    def to_dict(self) -> dict[str, Any]:
        """The transcript as plain values for JSON, with the keys of OpenAI's ``verbose_json``."""
        segments = [
            {"id": number, **dataclasses.asdict(segment), "tokens": list(segment.tokens)}
            for number, segment in enumerate(self.segments)
        ]
        about = {"text": self.text, "language": self.language, "duration": self.duration}
        return about | {"segments": segments}

    def to_srt(self) -> str:
        """The transcript as the text of a SubRip (.srt) file, with a subtitle for each segment."""
        return "".join(
            # The format has no escapes, and an arrow would start another subtitle.
            f"{number}\n{_times(segment, ',')}\n{_line(segment).replace('-->', '- ->')}\n\n"
            for number, segment in enumerate(self.segments, 1)
        )

    def to_vtt(self) -> str:
        """The transcript as the text of a WebVTT (.vtt) file, with a subtitle for each segment."""
        return "WEBVTT\n\n" + "".join(
            f"{_times(segment, '.')}\n{html.escape(_line(segment), quote=False)}\n\n"
            for segment in self.segments
        )


def _line(segment: Segment) -> str:
    return " ".join(segment.text.split())


def _times(segment: Segment, point: str) -> str:
    """The line of a subtitle that gives the start and end of `segment`.

    `point` is the character before the milliseconds. With "," the line is like ``00:00:01,000 -->
    00:00:02,400``.
    """

    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
