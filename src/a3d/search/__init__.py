"""Black-box search over genomes. It knows nothing of images."""
