"""Computes verdicts from attempts, rules and comparisons."""
