"""Turns a run's events into terminal output and report files."""
