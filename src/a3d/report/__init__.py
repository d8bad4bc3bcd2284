"""A run folder as one HTML file. Nothing here runs a model."""
