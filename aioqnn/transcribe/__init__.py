"""Speech to text with Whisper, on the queue that other models share."""

# Before any of its files: two threads may import those at once only after the package itself.
from .. import generate as generate
from ._transcriber import Transcriber, open_transcriber
from ._transcript import Segment, Transcript

__all__ = ["Segment", "Transcriber", "Transcript", "open_transcriber"]
