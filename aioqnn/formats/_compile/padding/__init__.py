"""A model at several sizes: preparing each, and finding out what padding does to its outputs."""
