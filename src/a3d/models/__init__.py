"""Classifiers: loading the user's, and building and storing our own."""
