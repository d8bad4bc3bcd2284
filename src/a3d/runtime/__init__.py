"""Run folders and their journals, workers and ranks."""
