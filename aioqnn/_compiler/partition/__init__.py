"""Divides a model between the backend and the host."""
