"""Checks the result against the definition, the original model and the real runtimes."""
