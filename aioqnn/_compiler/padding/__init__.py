"""Finds out on the CPU whether padding inputs, or running a batch in slices, changes answers."""
