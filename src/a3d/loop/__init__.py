"""The circuit: architecture search and attack search in turn."""
