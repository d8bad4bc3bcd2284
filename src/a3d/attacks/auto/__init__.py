"""The default attack."""
