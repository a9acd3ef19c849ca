"""Detects a node's hardware, and monitors GPU memory."""
