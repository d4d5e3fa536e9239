"""Cancellation tokens, and the QnnSignal handles that carry them to the device."""

from ._token import CancelToken

__all__ = ["CancelToken"]
