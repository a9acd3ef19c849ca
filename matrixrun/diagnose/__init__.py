"""Finds the root cause in a log."""
