"""Compares a compiled model with the CPU, and finds the nodes that make it wrong."""
