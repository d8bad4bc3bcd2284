"""Search for sequences of attacks."""
