"""The queue and its lanes (a C core and its Python twin), and waking the event loop."""
