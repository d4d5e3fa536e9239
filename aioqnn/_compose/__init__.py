"""Graphs that users compose from QNN's ops. They are recorded and checked in Python, and handed to
QNN only when they are finalized.
"""
