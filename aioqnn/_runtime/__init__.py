"""The native handles behind a Backend, a Context and a Graph, and their lifetimes."""
