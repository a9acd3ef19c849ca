"""Judges a cell's metrics by its gates, and against its baseline."""
