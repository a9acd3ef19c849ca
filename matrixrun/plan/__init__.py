"""Packs cells onto nodes and GPUs. Nothing here reads a clock or a file, or starts a process."""
