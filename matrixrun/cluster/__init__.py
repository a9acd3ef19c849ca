"""Reaches nodes and leases GPUs through Ray."""
