"""QNN's C API: its declarations, the search for its libraries, and thin typed calls into them."""
