"""Turns a language model's export into one step of fixed shapes."""
