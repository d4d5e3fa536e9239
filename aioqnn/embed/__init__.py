"""Vectors for texts, from a sentence-transformers model on the queue that other models share."""

from ._embedder import Embedder, open_embedder

__all__ = ["Embedder", "open_embedder"]
