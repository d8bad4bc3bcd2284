"""Search for robust cells."""
