"""One pass to a file. The catalogue in passes/ shows each with examples."""
