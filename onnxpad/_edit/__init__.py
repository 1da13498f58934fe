"""The patch, and the one editor that applies it."""
