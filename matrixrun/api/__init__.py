"""The stages put together: what the command line and Python programs call."""
