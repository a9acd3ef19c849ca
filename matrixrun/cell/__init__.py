"""Runs one attempt, in the cell's own interpreter. The top level is the driver SDK."""
