"""The queue and its lanes (a C core and a Python core), and waking the event loop."""
