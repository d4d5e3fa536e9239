"""Embeds texts as vectors with a sentence-transformers model.

The model shares the backend's queue with other models.
"""

# Before any of its files: two threads may import those at once only after the package itself.
from .. import generate as generate
from ._embedder import Embedder, open_embedder

__all__ = ["Embedder", "open_embedder"]
