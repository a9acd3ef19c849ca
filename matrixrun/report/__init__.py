"""Hears a run's events and writes what people and CI systems read."""
