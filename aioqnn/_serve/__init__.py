"""The HTTP server of ``aioqnn serve``.

`server` accepts connections, `guard` decides who may use them, and `app` lists the routes. Each
protocol has a package, whose ``routes.py`` holds its routes: `oip` is the Open Inference Protocol,
and `openai` is OpenAI's.

A route that runs a model is a subclass of `endpoint.Endpoint`, which gives it the limits, the trace
and the statistics. A kind of model is a subclass of `models.Served`, in its protocol's package.
"""
