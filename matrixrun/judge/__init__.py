"""Turns attempts, rules and comparisons into verdicts."""
