"""The driver `transformers`."""
