"""Finds the root cause in a log. It runs on nodes, so it imports only the standard library."""
