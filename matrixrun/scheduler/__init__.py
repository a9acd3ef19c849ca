"""Packs jobs onto nodes. It does no I/O."""
