"""Running a function in a child process, and going on after that process crashes."""
