"""Expands suites into cells, and selects among them."""
