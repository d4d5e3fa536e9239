"""Plain values that describe a model. Both the application and the compiler's process use them."""
