"""Finds the root cause in a log. Standard library only: it runs in the cell's own interpreter."""
