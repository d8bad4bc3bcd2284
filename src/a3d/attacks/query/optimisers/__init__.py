"""Derivative-free optimisers: one independent run per row. They know nothing of images."""
