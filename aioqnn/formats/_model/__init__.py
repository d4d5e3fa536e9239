"""What a model is, whatever its format: its bytes, its interface and its checks."""
