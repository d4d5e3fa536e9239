"""Vectors for texts, from a sentence-transformers model on the queue that other models share."""

# Before any of its files: two threads may import those at once only after the package itself.
from .. import generate as generate
from ._embedder import Embedder, open_embedder

__all__ = ["Embedder", "open_embedder"]
