"""The server's routes for the Open Inference Protocol, which takes and returns tensors.

The `parsing` and `answers` modules work on bytes alone, and know nothing of HTTP.
"""
