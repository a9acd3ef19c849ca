"""Supervises attempts on one machine."""
