"""Starts, watches and cleans up after attempts on one machine. Standard library only."""
