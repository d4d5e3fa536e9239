"""Composing graphs: recorded and checked in Python, then handed to QNN in one go."""
