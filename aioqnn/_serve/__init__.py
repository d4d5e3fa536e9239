"""The server of ``aioqnn serve``: the Open Inference Protocol over HTTP.

Every request passes `guard.py` first. `inference.py` has the whole path of a request.
`parsing` and `answers` know nothing of HTTP.
"""
