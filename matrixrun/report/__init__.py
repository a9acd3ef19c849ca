"""Renders a run's results for people and for CI systems."""
