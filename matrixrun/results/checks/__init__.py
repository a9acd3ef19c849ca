"""Checks a model's answers, and compares them with those of a baseline cell."""
