"""The QNN C API: declarations, finding the libraries, and one thin typed call each."""
