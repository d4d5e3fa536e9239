"""From a file to a context binary: the child process, and the cache's entries."""
