"""One suite for both dispatchers and every way that a backend can execute."""
