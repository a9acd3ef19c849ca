"""Estimates the memory that a model needs, from its sizes."""
