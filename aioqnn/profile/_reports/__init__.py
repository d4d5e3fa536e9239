"""Writes profiles as text, HTML, CSV, JSON and traces, reads them back from files, and compares two
of them.
"""
