"""Robust accuracy: attack, verify, and keep the evidence."""
