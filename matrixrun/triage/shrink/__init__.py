"""Reduces a failing cell to the smallest config that fails the same way."""
