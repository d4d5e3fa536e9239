"""Waiting, worker threads and streams, for asyncio and trio. It knows nothing of QNN."""
