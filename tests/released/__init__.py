"""What version 0.1.0 (commit 8b6d32c) wrote and accepted, which must keep working."""
