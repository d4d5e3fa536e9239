"""Loads and runs thousands of small models, and judges each without aioqnn's help."""
