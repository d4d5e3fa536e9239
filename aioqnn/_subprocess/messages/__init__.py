"""The values that the application and the compiler's process send each other."""
