"""Investigates known-issue rules and failures."""
