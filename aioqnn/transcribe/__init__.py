"""Speech to text with Whisper, on the queue that other models share."""

from ._transcriber import Transcriber, open_transcriber
from ._transcript import Segment, Transcript

__all__ = ["Segment", "Transcriber", "Transcript", "open_transcriber"]
