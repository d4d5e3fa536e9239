"""Waiting, worker threads and streams of results, on both asyncio and trio.

This package knows nothing of QNN.
"""
