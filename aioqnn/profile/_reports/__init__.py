"""Writes profiles as text, HTML, CSV, JSON and traces, reads them from files, and compares them."""
