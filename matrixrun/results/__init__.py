"""Computes verdicts from a run's events."""
