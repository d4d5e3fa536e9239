"""Generates text with a language model, on the queue that other models share."""

from ._chat import Reply
from ._generator import Generator, open_generator
from ._sampler import Sampler
from ._session import Session

__all__ = ["Generator", "Reply", "Sampler", "Session", "open_generator"]
