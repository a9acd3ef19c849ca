"""Expands suites into cells, and picks among them."""
