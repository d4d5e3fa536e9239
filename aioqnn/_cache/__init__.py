"""The folder of compiled models, which threads and processes share."""
