"""Durations, memory use and verdicts from earlier runs."""
