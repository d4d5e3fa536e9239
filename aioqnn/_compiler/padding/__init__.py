"""Finds out on the CPU whether a model's answers stay the same when its inputs are padded, or when
a batch is run in slices.
"""
