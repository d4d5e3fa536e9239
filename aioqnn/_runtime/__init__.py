"""What stands behind a Backend, a Context and a Graph: native handles and their lifetimes."""
