"""The server of ``aioqnn serve``: the Open Inference Protocol over HTTP.

`inference.py` has the whole path of a request. `parsing` and `answers` know nothing of HTTP.
"""
