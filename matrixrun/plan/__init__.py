"""Packs cells onto nodes and GPUs. Pure: no clock, no files, no processes."""
