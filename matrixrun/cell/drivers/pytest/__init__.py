"""The driver `pytest`."""
