"""What is particular to Windows or to aarch64, and which tests run there under emulation."""
