"""Finds out on the CPU whether padding and slicing leave the answer as it is."""
